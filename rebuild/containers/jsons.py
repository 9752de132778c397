"""The JSON files of a checkpoint."""

import json
from typing import Any

from rebuild import limits
from rebuild.containers.damage import damaged
from rebuild.containers.records import expect


def loads(data: bytes, label: str) -> dict[str, Any]:
    limits.spend(opcodes=data.count(b",") + data.count(b"[") + data.count(b"{"))
    try:
        return expect(json.loads(data), dict, label)
    except (ValueError, RecursionError) as error:
        raise damaged(label, f"JSON file ({error})", data) from None
