"""Runs a built-in controller in MuJoCo."""
