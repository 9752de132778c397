"""Traces JAX code."""
