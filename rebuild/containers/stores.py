"""Files in a TensorStore that lies in memory, where no path or address leads anywhere else."""

from typing import Any

import numpy as np
import tensorstore

_LARGE_BYTES = 1 << 20


class MemoryStore:
    def __init__(self) -> None:
        self._context = tensorstore.Context()
        self._files = tensorstore.KvStore.open("memory://files/", context=self._context).result()
        self._layers: list[dict[str, Any]] = [{"base": "memory://files/"}]

    def add(self, name: str, data: bytes) -> None:
        if len(data) < _LARGE_BYTES:
            self._files[name] = data
            return
        # Writing a key copies its value. An uncompressed array of one chunk keeps the very bytes that it is
        # given, so a large file is written as that, and its name leads to the chunk.
        folder, shape = f"memory://large/{len(self._layers)}/", [len(data)]
        metadata = {"dtype": "|u1", "shape": shape, "chunks": shape, "compressor": None, "fill_value": None}
        spec = {"driver": "zarr", "kvstore": folder, "metadata": metadata}
        array = tensorstore.open(spec, context=self._context, create=True).result()
        array.write(np.frombuffer(data, np.uint8), can_reference_source_data_indefinitely=True).result()
        self._layers.append({"exact": name, "base": f"{folder}0"})

    def open_array(self, spec: dict[str, Any], name: str, is_ocdbt: bool) -> Any:
        """A future of the array in the folder `name`, or under that name in the files' OCDBT database."""
        files = {"driver": "kvstack", "layers": self._layers}
        store = {"driver": "ocdbt", "base": files} if is_ocdbt else files
        return tensorstore.open(
            spec | {"kvstore": store | {"path": f"{name}/"}}, context=self._context, read=True
        )
