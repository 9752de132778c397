"""The JSON files of a checkpoint."""

import json
from typing import Any

from rebuild import limits
from rebuild.containers.damage import damaged
from rebuild.containers.records import expect
from rebuild.containers.repeats import limit_text


def loads(data: bytes, label: str) -> dict[str, Any]:
    limits.spend(opcodes=data.count(b",") + data.count(b"[") + data.count(b"{"))
    try:
        fields = expect(json.loads(data), dict, label)
    except (ValueError, RecursionError) as error:
        raise damaged(label, f"JSON file ({error})", data) from None
    limit_text(fields, len(data), label)
    return fields
