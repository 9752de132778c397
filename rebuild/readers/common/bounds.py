"""Action bounds that a checkpoint lacks, from --action-low and --action-high."""

from typing import Any

import numpy as np

from rebuild.containers.records import describe
from rebuild.errors import OptionError
from rebuild.graph.ports import Array
from rebuild.options import Options

GIVEN = "given by --action-low and --action-high"


def given_bounds(options: Options, shape: tuple[int, ...], advice: str) -> tuple[Array, Array] | None:
    """The low and high that the options give, in float32 and in the action's shape."""
    if (options.action_low is None) != (options.action_high is None):
        raise OptionError("--action-low and --action-high go together.", "Give both.")
    if options.action_low is None:
        return None
    low = _parsed(options.action_low, "--action-low", shape, advice)
    return low, _parsed(options.action_high, "--action-high", shape, advice)


def check_bounds(low: Array, high: Array, origin: str, advice: str) -> None:
    if not (low < high).all():
        raise OptionError(f"Of the action bounds {origin}, a lower one is not below its upper one.", advice)
    if not np.isfinite([low, high]).all():
        raise OptionError(f"The action bounds {origin} must be finite.", advice)


def _parsed(given: Any, flag: str, shape: tuple[int, ...], advice: str) -> Array:
    try:
        array = np.asarray(given)
        if array.dtype.kind not in "iuf" or np.isnan(array).any():
            raise ValueError
        with np.errstate(over="ignore"):
            return np.broadcast_to(array.astype(np.float32), shape)
    except ValueError:
        size = f"{shape[-1]} numbers"
        action = f"{shape[0]} agents with {size} each" if len(shape) > 1 else f"an action of {size}"
        raise OptionError(f"{flag} {describe(given)} does not fit {action}.", advice) from None
