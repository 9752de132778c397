"""The forks of rsl_rl for which there is a descriptor, known by the names of their tensors."""

from typing import Any, NamedTuple

from rebuild.errors import Advice, Remedy, UnsupportedError


class _Fork(NamedTuple):
    kind: str
    descriptor: str
    tensors: tuple[str, ...]


_FORKS = (
    _Fork(
        "HIM, whose actor takes the results of an estimator",
        "rsl_rl_him.json",
        ("estimator.encoder.0.weight", "estimator.proto.weight", "actor.0.weight"),
    ),
    _Fork(
        "RMA, whose actor takes the result of an adaptation module",
        "rsl_rl_rma.json",
        ("adaptation_module.0.weight", "actor_body.0.weight"),
    ),
)


def refuse_described_fork(saved: Any) -> None:
    """`saved` is a runner's checkpoint, or the model's state dict alone."""
    model = saved.get("model_state_dict", saved) if isinstance(saved, dict) else None
    for fork in _FORKS:
        if isinstance(model, dict) and all(name in model for name in fork.tensors):
            advice = (
                f"Copy {fork.descriptor} from the folder `architectures` of rebuild's repository, check its "
                "sizes and activations against the fork's, and pass it with --architecture FILE."
            )
            raise UnsupportedError(
                f"The policy is of a fork of rsl_rl in the manner of {fork.kind}.",
                Advice(advice, Remedy.DESCRIPTOR),
            )
