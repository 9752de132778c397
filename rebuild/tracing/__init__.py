"""Turns torch or JAX code into values of a graph. It knows no reinforcement-learning library."""
