"""Runs the user's own class with real Python and real torch, as the reference for what `--source` read."""
