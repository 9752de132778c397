"""TorchScript and .pt2 files of other tools, loaded by torch."""
