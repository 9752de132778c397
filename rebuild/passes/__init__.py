"""Rewrites of a computation, which hold for every source and every target."""
