"""TorchRL, running."""
