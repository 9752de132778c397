"""The ways in which following a file's code can stop."""

from typing import NoReturn

from rebuild.errors import TRUST_CODE, Advice, OptionError, UnsupportedError


class Misfit(OptionError):
    """The code fails on an observation of this shape, as it would in torch."""


def refuse(what: str, advice: str | Advice = TRUST_CODE) -> NoReturn:
    raise UnsupportedError(f"The module's code {what}.", advice)


def refuse_reading(how: str) -> NoReturn:
    refuse(
        f"reads its data into a plain value ({how}), on which it may branch",
        "An export takes the same steps for every observation. In the module's source, keep the data in "
        "tensors and choose with `torch.where`.",
    )


def refuse_sampling(call: str) -> NoReturn:
    refuse(
        f"samples ({call}), and an export is deterministic",
        "Script or trace the policy in evaluation mode, so that it returns the mean or the likeliest action.",
    )
