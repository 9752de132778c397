"""One PyTorch source for a graph, and the targets that are made from it."""
