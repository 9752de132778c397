"""Rebuild a trained reinforcement-learning policy so that it runs without its library.

The names in `__all__` are the whole public API. The submodules are private, and may change.
"""

from typing import TYPE_CHECKING, Any

from rebuild._version import VERSION as __version__
from rebuild.errors import (
    BundleError,
    CheckpointError,
    ExportError,
    InputError,
    OptionError,
    RebuildError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from rebuild.policy import Policy, extract, load

__all__ = [
    "BundleError",
    "CheckpointError",
    "ExportError",
    "InputError",
    "OptionError",
    "Policy",
    "RebuildError",
    "UnsupportedError",
    "__version__",
    "extract",
    "load",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `rebuild --help` need not wait for NumPy.
    if name in ("Policy", "extract", "load"):
        from rebuild import policy

        return getattr(policy, name)
    raise AttributeError(f"module 'rebuild' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
