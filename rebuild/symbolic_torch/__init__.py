"""torch without torch: what its tensors, functions and layers compute, as values of a graph.

A use that is not covered raises NoRule, and a shape that torch would reject raises GraphError.
"""
