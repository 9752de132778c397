"""Layers, activations and array functions, composed of the graph's ops with no framework."""
