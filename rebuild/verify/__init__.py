"""`rebuild verify`: runs a bundle, its exports and its library side by side, and compares their actions."""
