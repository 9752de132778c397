"""Files of the repository that several tests read."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
PENDULUM = EXAMPLES / "sbx_td3.zip"
PENDULUM_ACTIONS = EXAMPLES / "sbx_td3_recorded.npz"
SBX_LOADS_PENDULUM = sys.version_info[:2] == (3, 11)
"""SBX saves bytecode, which only the same version of Python can load."""
