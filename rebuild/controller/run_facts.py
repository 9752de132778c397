"""What a policy's own files show of its training run. It completes and checks a controller's record."""

from typing import NamedTuple


class RunFacts(NamedTuple):
    groups: tuple[str, ...] = ()
    """The observation groups that the policy reads, if a config names them."""
    clip_observation: float | None = None
    clip_action: float | None = None
    """The wrapper's clips. Infinite where a config shows that there is none, and None where no file says."""
    lacks_clips: bool = False
    """Whether the graph is yet to get these clips, as another tool's export is."""
    joints: tuple[str, ...] = ()
    """From an export's metadata, in the simulator's order."""
    default_pose: tuple[float, ...] = ()
    action_scale: tuple[float, ...] = ()
    """From that metadata too, which has only three decimals."""

    @property
    def clips(self) -> tuple[float | None, float | None]:
        """That of the observation and that of the action, each None unless there is one."""
        observation, action = (
            x if x and x < 3e38 else None for x in (self.clip_observation, self.clip_action)
        )
        return observation, action
