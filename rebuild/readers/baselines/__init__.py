"""Stable-Baselines3, sb3-contrib and SBX, which share a zip layout, spaces, action heads and VecNormalize."""

from rebuild.bundle import Bundle
from rebuild.containers.source import Source
from rebuild.options import Options
from rebuild.readers.baselines import run_folder
from rebuild.readers.baselines.assembly import ForwardPass, acts_on_frames, assemble, stack_normalised
from rebuild.readers.baselines.locating import Place, locate, place_of
from rebuild.readers.baselines.policy_file import read_policy_file
from rebuild.readers.baselines.saved import Saved
from rebuild.readers.common.notes import Notes


def read(found: tuple[Place, Saved], options: Options) -> Bundle:
    (place, saved), notes = found, Notes()
    network = read_network(saved)
    vecnormalize = run_folder.find_vecnormalize(place, saved, options, notes)
    if vecnormalize and acts_on_frames(vecnormalize, saved, options):
        return stack_normalised(assemble(saved, network, options, None, notes), vecnormalize, options)
    return assemble(saved, network, options, vecnormalize, notes)


def recognise(source: Source) -> tuple[Place, Saved] | None:
    """The model's zip or the policy's own file. None for another library's checkpoint."""
    if policy := read_policy_file(source):
        return place_of(source), policy
    place = locate(source)
    return None if place is None else (place, Saved(place.members, place.prefix))


def read_network(saved: Saved) -> ForwardPass:
    if saved.is_sbx:
        from rebuild.readers.baselines.sbx.policies import read_network
    else:
        from rebuild.readers.baselines.sb3.policies import read_network
    return read_network(saved)
