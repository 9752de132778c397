"""One spelling of the ops in PyTorch, and the targets that are made from it."""
