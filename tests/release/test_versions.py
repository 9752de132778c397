"""Bundles and exports say which versions wrote them, outside the fingerprint."""

import json
import shutil
from dataclasses import replace

import pytest

import rebuild
from rebuild.targets import TARGETS
from rebuild.verify.exports import open_export
from tests.support.paths import PENDULUM, ROOT

NOW = rebuild.__version__


def test_a_bundle_records_the_version_that_read_the_checkpoint(cli, tmp_path):
    cli("extract", PENDULUM)
    assert json.loads((tmp_path / "bundle" / "architecture.json").read_text())["rebuild_version"] == NOW
    described = json.loads(cli("inspect", "bundle", "--json")[1])
    assert described["rebuild_version"] == {"bundle": NOW, "export": NOW}


def test_an_earlier_bundle_is_not_given_a_version_that_did_not_write_it():
    described = rebuild.load(ROOT / "tests" / "bundle" / "format_1" / "every_op").describe()
    assert described["rebuild_version"] == {"bundle": None, "export": NOW}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_an_export_records_both_versions(target, tmp_path):
    bundle = rebuild.extract(PENDULUM)._bundle
    rebuild.Policy(replace(bundle, rebuild_version="0.1.5")).export(tmp_path / "out", target)
    description = open_export(tmp_path / "out", bundle).description
    assert description["fingerprint"] == bundle.fingerprint()
    if target == "c":
        header = (tmp_path / "out" / "policy.h").read_text()
        assert f'#define POLICY_EXPORT_VERSION "{NOW}"\n#define POLICY_BUNDLE_VERSION "0.1.5"\n' in header
        assert all(f"rebuild {NOW}," in file.read_text().splitlines()[0] for file in tmp_path.glob("out/*"))
    else:
        assert description["rebuild_version"] == {"bundle": "0.1.5", "export": NOW}


@pytest.mark.parametrize("text", ['1"\n#error', "1\n", "1 */", ""])
def test_a_version_is_never_free_text(text, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "bundle" / "format_1" / "every_op", tmp_path / "bundle")
    descriptor = json.loads((folder / "architecture.json").read_text())
    (folder / "architecture.json").write_text(json.dumps(descriptor | {"rebuild_version": text}))
    with pytest.raises(rebuild.BundleError, match="rebuild_version"):
        rebuild.load(folder)
