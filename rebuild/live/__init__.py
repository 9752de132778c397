"""All that runs a library: live policies, and checkpoints whose code the user trusts."""
