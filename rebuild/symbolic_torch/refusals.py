"""The ways in which following a module's code can stop."""

from typing import NoReturn

from rebuild.errors import TRUST_CODE, Advice, UnsupportedError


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
        "Save the policy in evaluation mode, and have it return the mean or the likeliest action.",
    )
