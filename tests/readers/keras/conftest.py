import json
import zipfile

import h5py
import pytest

from tests.support.keras_models import L, chain, disturb, observations, save


class Saved:
    """A disturbed model in both formats, with ways to alter the files."""

    def __init__(self, model, folder):
        self.model, self.obs = disturb(model), observations(model.inputs[0])
        self.h5, self.zip = (save(model, folder / f"model.{suffix}") for suffix in ("h5", "keras"))

    def predict(self):
        return self.model.predict(self.obs, verbose=0)

    def with_config(self, change):
        """The .h5 file, after `change` was given the list of its layers."""
        with h5py.File(self.h5, "r+") as file:
            config = json.loads(file.attrs["model_config"])
            change(config["config"]["layers"])
            file.attrs["model_config"] = json.dumps(config)
        return self.h5

    def with_attributes(self, **attributes):
        with h5py.File(self.h5, "r+") as file:
            file.attrs.update(attributes)
        return self.h5

    def unpacked(self):
        with zipfile.ZipFile(self.zip) as archive:
            archive.extractall(folder := self.zip.with_suffix(""))
        return folder


@pytest.fixture
def saved(tmp_path):
    return lambda model: Saved(model, tmp_path)


@pytest.fixture
def mlp(saved):
    names = ["dense_2", "dense", "dense_1"]
    return saved(
        chain((4,), *(L.Dense(4, "relu" if name != "dense_1" else None, name=name) for name in names))
    )
