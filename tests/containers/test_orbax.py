"""Folders of the real Orbax, in each layout and as people pass them on."""

import json
import shutil
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pytest
from flax import serialization
from orbax import checkpoint as ocp

import rebuild
from rebuild.containers.archive import Folder, Zip
from rebuild.containers.arrays import as_array
from rebuild.containers.source import Source
from rebuild.containers.stores import MemoryStore
from rebuild.readers import refusing_surprises
from rebuild.readers.described.weights import read_weights

RNG = np.random.default_rng(0)
ARRAYS = {
    "layers.0.kernel": RNG.normal(size=(6, 40)).astype(np.float32),
    "layers.1.a.b": np.zeros(70, np.float32),
    "half": np.array([0.5, -3], np.float32),
    "step": np.array(7),
}
TREE = {
    "layers": [{"kernel": ARRAYS["layers.0.kernel"]}, {"a.b": ARRAYS["layers.1.a.b"]}],
    "half": jnp.asarray(ARRAYS["half"], jnp.bfloat16),
    "step": 7,
    "name": "run",
    "nothing": None,
}


def save(path, tree=TREE, **layout):
    chunked = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=256), tree)
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**layout)).save(path, tree, save_args=chunked)
    return path


def read(path):
    with refusing_surprises(path), Source(path) as source:
        return {name: tensor.read() for name, tensor in read_weights(source, None).tensors.items()}


def refused(path, words):
    with pytest.raises(rebuild.RebuildError, match=f"(?s){words}"):
        read(path)


@pytest.fixture
def plain(tmp_path):
    return save(tmp_path / "plain", use_ocdbt=False)


@pytest.mark.parametrize("use_zarr3", [False, True])
@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_each_layout_as_a_folder_a_zip_and_one_of_its_files(use_ocdbt, use_zarr3, tmp_path):
    folder = save(tmp_path / "run" / "10", use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    zipped = shutil.make_archive(tmp_path / "copy", "zip", tmp_path, "run")
    for path in (folder, folder.parent, tmp_path / zipped, folder / "_METADATA"):
        np.testing.assert_equal(read(path), ARRAYS)


def test_the_old_msgpack_file_with_arrays_tuples_and_placeholders(plain):
    pair = msgspec.msgpack.Ext(4, serialization.msgpack_serialize([np.ones(2)]))
    tree = {"pair": pair, "far": "PLACEHOLDER://layers.0.kernel", "name": "PLACEHOLDER://name"}
    (plain / "checkpoint").write_bytes(msgspec.msgpack.encode(tree))
    (plain / "_METADATA").unlink()
    np.testing.assert_equal(read(plain), {"pair.0": np.ones(2), "far": ARRAYS["layers.0.kernel"]})


def test_a_managers_steps_are_listed_and_inspect_shows_one(cli, tmp_path):
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(3, step)}))
    assert "several Orbax checkpoints: 10/default/, 9/default/" in cli("inspect", "run")[2]
    assert json.loads(cli("inspect", "run/9", "--json")[1])["tensors"] == {
        "w": {"dtype": "int64", "shape": [3]}
    }
    assert "not one of Brax.\nFor bare weights" in cli("extract", "run/9")[2]


def test_an_unfinished_save(plain, tmp_path):
    unfinished = plain.rename(tmp_path / "10.orbax-checkpoint-tmp-3")
    for path in (unfinished, tmp_path):
        refused(path, "never finished")


@pytest.mark.parametrize("use_zarr3", [False, True])
def test_a_missing_chunk_is_not_read_as_zeros(use_zarr3, tmp_path):
    folder = save(tmp_path / "run", use_ocdbt=False, use_zarr3=use_zarr3)
    max(path for path in (folder / "layers.0.kernel").rglob("[0-9]*") if path.is_file()).unlink()
    refused(folder, "layers.0.kernel .* lacks a chunk")


def test_files_that_were_left_behind(tmp_path):
    folder = save(tmp_path / "run")
    largest = max(folder.rglob("d/*"), key=lambda path: path.stat().st_size)
    largest.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(folder, "Git LFS pointer")
    largest.unlink()
    refused(folder, "missing or damaged.*`d` folders")
    metadata = folder / "_METADATA"
    metadata.write_text(metadata.read_text().replace('"skip_deserialize": false', '"skip_deserialize": true'))
    refused(folder, "lacks the file `checkpoint`")
    metadata.unlink()
    refused(folder, "no _METADATA")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"shape": [2**20, 2**20]}, "limit"),
        ({"chunks": [2**15, 2**15]}, "limit"),
        ({"shape": [2**12, 2**12], "chunks": [1, 1]}, "limit"),
        ({"dtype": "<c8"}, "complex64, which rebuild does not read"),
    ],
)
def test_an_array_past_a_limit_or_of_another_type(changes, words, plain):
    path = plain / "layers.0.kernel" / ".zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    refused(plain, words)


def test_a_folder_past_the_limit(plain, monkeypatch):
    monkeypatch.setattr("rebuild.limits.MEMBER_BYTES", 500)
    refused(plain, "past the limit of 500 bytes")


@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_only_the_checkpoints_files_are_read_and_each_once(use_ocdbt, tmp_path, monkeypatch):
    large = RNG.normal(size=400_000).astype(np.float32)
    folder = tmp_path / "run"
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt)).save(folder, {"w": large})
    strangers = ["video.mp4", "d/video.mp4", "w/video.mp4", "w/0.bak", "old/w/0", f"old/d/{'a' * 32}"]
    for name in strangers:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"no part of it")
    names = []
    for kind in (Folder, Zip):
        monkeypatch.setattr(
            kind, "read", lambda self, name, own=kind.read: names.append(name) or own(self, name)
        )
    for path in (folder, tmp_path / shutil.make_archive(tmp_path / "copy", "zip", folder)):
        names.clear()
        np.testing.assert_equal(read(path), {"w": large})
        data = [name for name in names if name != "w/.zarray"]
        assert set(data).isdisjoint(strangers) and len(set(data)) == len(data) > 1


@pytest.mark.parametrize("layout", ["database", "msgpack", "zip"])
def test_a_large_file_is_in_memory_once(layout, tmp_path):
    folder, tree = tmp_path / "run", {"w": np.ones(3), "unread": RNG.integers(2**62, size=1 << 20)}
    if layout == "msgpack":
        folder.mkdir()
        (folder / "checkpoint").write_bytes(serialization.msgpack_serialize(tree))
    else:
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler()).save(folder, tree)
    path = tmp_path / shutil.make_archive(tmp_path / "copy", "zip", folder) if layout == "zip" else folder
    tracemalloc.start()
    try:
        with Source(path) as source:
            assert as_array(source.orbax.tree["w"], "w").tolist() == [1, 1, 1]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.7 * tree["unread"].nbytes


def test_a_store_keeps_a_large_file_without_a_copy():
    store, data = MemoryStore(), bytes(2 << 20)
    before = sys.getrefcount(data)
    store.add("w/0", data)
    assert sys.getrefcount(data) > before


def test_a_missing_data_file_is_not_read_as_zeros_where_a_chunk_may_be_left_out(tmp_path):
    folder = tmp_path / "run"
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=True)).save(folder, {"w": RNG.normal(size=9000)})
    metadata = json.loads((folder / "_METADATA").read_text())
    (folder / "_METADATA").write_text(json.dumps(metadata | {"store_array_data_equal_to_fill_value": False}))
    max(folder.rglob("d/*"), key=lambda path: path.stat().st_size).unlink()
    refused(folder, "missing or damaged")


@pytest.mark.parametrize("name", ["../half", "\ud800"])
def test_a_name_leads_nowhere_outside_the_folder(name, plain, tmp_path):
    (plain / "half").rename(tmp_path / "half")
    (plain / "_METADATA").write_text((plain / "_METADATA").read_text().replace('"half"', json.dumps(name)))
    refused(plain, "is missing")


def test_the_missing_extra_is_named(plain, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    monkeypatch.delitem(sys.modules, "rebuild.containers.stores")
    refused(plain, "pip install tensorstore.*extra `orbax`")
