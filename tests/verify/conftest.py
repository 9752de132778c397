import json

import pytest


@pytest.fixture
def verify(cli):
    """Runs `rebuild verify --json`, and gives its status, its report and its stderr."""

    def run(*arguments):
        status, out, err = cli("verify", *arguments, "--json")
        return status, json.loads(out) if out else None, err

    return run
