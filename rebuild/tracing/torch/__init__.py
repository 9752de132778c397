"""Traces torch code."""
