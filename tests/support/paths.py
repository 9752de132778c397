"""Files of the repository that several tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
PENDULUM = EXAMPLES / "sbx_td3.zip"
PENDULUM_ACTIONS = ROOT / "tests" / "examples" / "sbx_td3_recorded.npz"
