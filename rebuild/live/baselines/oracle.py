"""`predict` of Stable-Baselines3, sb3-contrib and SBX, behind the library's own VecNormalize."""

import contextlib
import inspect
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from rebuild.checking.actors import Outputs, Step
from rebuild.containers.archive import read_file
from rebuild.errors import OptionError, UnsupportedError
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, Array, Input
from rebuild.live.baselines.load import load_vecnormalize, policy_of
from rebuild.live.baselines.statistics import likeliest, nearby_normalisers, normalisers_above
from rebuild.live.baselines.training import as_trained, difference_of
from rebuild.live.loading import Loaded
from rebuild.options import Options
from rebuild.passes.frames import Stacking
from rebuild.readers.baselines import run_folder, zoo
from rebuild.readers.baselines.evidence import Evidence
from rebuild.readers.baselines.locating import Place

_CHOOSE = "Pass --vecnormalize FILE, or --no-vecnormalize if observations were not normalised."
_FORGONE = (
    "Training ran under VecNormalize, and --no-vecnormalize took it from the reference. Unless it normalised "
    "only rewards, a match does not mean that raw observations give the trained agent's actions."
)
_SAME_CHECKPOINT = "Give the checkpoint that the bundle was extracted from."


class Oracle:
    def __init__(self, loaded: Loaded, graph: Graph, options: Options) -> None:
        (self._policy, place, saved), path, self._graph = policy_of(loaded), loaded.source.path, graph
        self._state: Any = None
        self._stacking = Stacking.of(options) if options.frame_stack else None
        self._starts = np.ones(0, bool)
        options.allow_only(str(path), "vecnormalize", "no_vecnormalize")
        self._spaces = _by_port(self._policy.observation_space, graph)
        self._check_inputs(path)
        if options.act_as == "training" and difference_of(self._policy, saved):
            self._policy = as_trained(self._policy, saved)

        evidence, config, saved_by = Evidence(saved), zoo.RunConfig(place), saved.version
        used = config.normalises or evidence.used
        self.notes: list[str] = []
        file, self._normaliser = self._choose_normaliser(path, place, evidence, used, options)

        package = "sbx-rl" if saved.is_sbx else "stable-baselines3"
        self.description = (
            f"{type(self._policy).__name__}.predict of {package} {version(package)}, loaded from {path}, "
            + (f"after VecNormalize.normalize_obs from {file}." if file else "with no VecNormalize.")
        )
        self.notes += [_FORGONE] if used and options.no_vecnormalize else []
        self.doubts = []
        if options.vecnormalize is None and not options.no_vecnormalize and used is not False:
            found = f"{file} was found and applied" if file else "No VecNormalize file was found"
            doubt = f"{found} for the library. If that is wrong, the bundle may be right."
            self.doubts.append(f"{doubt} {_CHOOSE}")
        if saved_by and saved_by != (installed := version("stable-baselines3")):
            self.doubts.append(
                f"{path} was saved with stable-baselines3 {saved_by} and loaded with {installed}, which may "
                "act differently. The version that saved it is the true reference."
            )

    def reset(self, rows: int) -> None:
        self._state, self._starts = None, np.ones(rows, bool)

    def each_frame(self, step: Step) -> Step:
        if self._fits(self._normaliser, self._graph.observations):
            return step
        ports = self._frames()
        obs = self._normalised(ports, step)
        return [*(_transposed(port, obs[port.name], port.shape) for port in ports), *step[len(ports) :]]

    def _frames(self) -> Sequence[Input]:
        ports, how = self._graph.observations, self._stacking
        return [how.frame_port(port) for port in ports] if how else ports

    def _normalised(self, ports: Sequence[Input], step: Step) -> dict[str, Array]:
        normaliser = self._normaliser if self._fits(self._normaliser, ports) else None
        shapes = _statistics_shapes(normaliser)
        obs = {
            port.name: _transposed(port, x, shapes.get(port.name))
            for port, x in zip(ports, step, strict=False)
        }
        if normaliser is None:
            return obs
        normalise = normaliser.normalize_obs
        return dict(normalise(obs)) if self._graph.takes_dict else {"obs": normalise(obs["obs"])}

    def step(self, step: Step) -> Outputs:
        graph, ports = self._graph, self._graph.observations
        obs = self._normalised(ports, step)
        obs = {port.name: _transposed(port, obs[port.name], self._spaces[port.name].shape) for port in ports}
        mask = {"action_masks": step[-1]} if graph.mask else {}
        action, self._state = self._policy.predict(
            obs if graph.takes_dict else obs["obs"], self._state, self._starts, deterministic=True, **mask
        )
        self._starts = np.zeros_like(self._starts)
        return {ACTION: np.asarray(action)}

    def _check_inputs(self, path: Path) -> None:
        graph, policy = self._graph, self._policy
        fits = set(self._spaces) == {port.name for port in graph.observations} and all(
            _takes(port, self._spaces[port.name].shape) for port in graph.observations
        )
        if not fits:
            takes = ", ".join(f"{port.name}: {port.type}" for port in graph.observations)
            raise OptionError(
                f"As this library version loads it, {path} takes {policy.observation_space}, and the bundle "
                f"takes {takes}.",
                f"{_SAME_CHECKPOINT} If this is it, use the library version that saved it.",
            )
        if ("action_masks" in inspect.signature(policy.predict).parameters) != (graph.mask is not None):
            raise OptionError(f"Only one of {path} and the bundle takes an action mask.", _SAME_CHECKPOINT)

    def _choose_normaliser(
        self, model: Path, place: Place, evidence: Evidence, used: bool | None, options: Options
    ) -> tuple[Path | None, Any]:
        if options.vecnormalize is not None:
            file = Path(options.vecnormalize)
            if not self._fits(normaliser := load_vecnormalize(read_file(file), file)):
                problem = f"The statistics in {file} do not fit {model}."
                raise OptionError(problem, "Give this run's own file.")
            _refuse_contradicted(file, evidence)
            return file, normaliser
        if options.no_vecnormalize:
            return None, None
        found = [
            (file, normaliser) for file, normaliser in nearby_normalisers(place) if self._fits(normaliser)
        ]
        above = ""
        if not found:
            found, above = normalisers_above(place, evidence)
        if used is False:
            # Its last run may have been a short one, after the training proper.
            if doubted := [file for file, normaliser in found if normaliser.norm_obs]:
                problem = f"{model} was last trained without VecNormalize, and yet {doubted[0]} fits it."
                raise OptionError(problem, _CHOOSE)
            return None, None
        if len(found) > 1:
            files = ", ".join(str(file) for file, _ in found)
            problem = f"Several VecNormalize files could belong to {model}: {files}."
            raise OptionError(problem + likeliest(place, evidence), _CHOOSE)
        if used and not found:
            problem = f"{model} was trained under VecNormalize, and no file of it lies beside it. {above}"
            raise OptionError(problem.rstrip(), _CHOOSE)
        if above and not found:
            self.notes.append(f"{above} The library ran without them.")
        return found[0] if found else (None, None)

    def _fits(self, normaliser: Any, inputs: Sequence[Input] = ()) -> bool:
        """Whether the statistics fit `inputs` or, with none given, the whole observation or one frame."""
        if not inputs:
            return any(self._fits(normaliser, ports) for ports in (self._graph.observations, self._frames()))
        ports = {port.name: port for port in inputs}
        shapes = _statistics_shapes(normaliser)
        return all(name in ports and _takes(ports[name], shape) for name, shape in shapes.items())


def _refuse_contradicted(file: Path, evidence: Evidence) -> None:
    """A match under statistics that the zip contradicts would mean nothing."""
    # The library can load a subclass, which the reader cannot.
    with contextlib.suppress(UnsupportedError):
        evidence.refuse_contradicted(run_folder.read_given(file))


def _by_port(space: Any, graph: Graph) -> dict[str, Any]:
    is_dict = isinstance(getattr(space, "spaces", None), dict)
    if is_dict != graph.takes_dict:
        return {}
    return dict(space.spaces) if is_dict else {"obs": space}


def _statistics_shapes(normaliser: Any) -> dict[str, tuple[int, ...]]:
    if normaliser is None or not normaliser.norm_obs:
        return {}
    running = normaliser.obs_rms
    if isinstance(running, dict):
        return {key: running[key].mean.shape for key in normaliser.norm_obs_keys}
    return {"obs": running.mean.shape}


def _takes(port: Input, shape: tuple[int, ...]) -> bool:
    return shape == port.shape or (port.other_layout is not None and shape == port.other_layout[0])


def _transposed(port: Input, images: Array, shape: tuple[int, ...] | None) -> Array:
    """A batch in whichever of an image's two layouts has this shape."""
    if shape is None or images.shape[1:] == shape or port.other_layout is None:
        return images
    axes = np.array(port.other_layout[1])
    return images.transpose(0, *((axes if shape == port.shape else np.argsort(axes)) + 1))
