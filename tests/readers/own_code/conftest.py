import sys

import pytest

from tests.support.own_projects import Project


@pytest.fixture
def project(cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield (project := Project(tmp_path, cli))
    project.forget()
