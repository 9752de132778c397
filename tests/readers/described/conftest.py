import json

import pytest
import torch

import rebuild


@pytest.fixture
def described(tmp_path):
    """Extracts a state dict, or the file at a path, with a descriptor that has these nodes."""

    def extract(weights, nodes, shape=(4,), options=None, **fields):
        if isinstance(weights, dict):
            torch.save(weights, tmp_path / "weights.pt")
            weights = tmp_path / "weights.pt"
        descriptor = {"inputs": [{"shape": shape}], "nodes": nodes, **fields}
        (tmp_path / "net.json").write_text(json.dumps(descriptor))
        return rebuild.extract(weights, architecture=tmp_path / "net.json", **(options or {}))

    return extract


@pytest.fixture
def disturbed():
    """Moves every weight and statistic of a module away from where it starts."""

    def disturb(module):
        torch.manual_seed(0)
        with torch.no_grad():
            for name, tensor in module.state_dict().items():
                if name.endswith("running_var"):
                    tensor.uniform_(0.5, 2)
                elif torch.is_tensor(tensor) and tensor.is_floating_point():
                    tensor.normal_(0, 1.5 / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 0.5)
        return module.eval().requires_grad_(False)

    return disturb
