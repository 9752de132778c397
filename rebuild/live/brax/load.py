"""Finds a checkpoint of Brax, which only the oracle goes on to load."""

from typing import Any

from rebuild.containers.source import Source
from rebuild.live.loading import Keywords, Loaded
from rebuild.readers import brax, refusing_surprises


def owns(source: Any, keywords: Keywords) -> bool:
    return False


def load(source: Source) -> Loaded | None:
    with refusing_surprises(source.path):
        found = brax.recognise(source)
    return found and Loaded(source, None, found)
