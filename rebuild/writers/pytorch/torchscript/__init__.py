"""Makes a TorchScript file without torch, whose own functions for that have been removed."""
