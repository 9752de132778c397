"""Live policies, and checkpoints whose code the user trusts. Only here is anyone else's code run."""
