"""Brax. Its files hold no code, and its live policies are functions, so only `verify` runs it."""
