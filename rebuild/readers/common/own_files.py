"""What a file that rebuild wrote says about its policy, which a bundle that is made from it keeps."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from rebuild.bundle import Bundle
from rebuild.controller.description import Controller
from rebuild.errors import OptionError, UnsupportedError, printable
from rebuild.options import Options

R = TypeVar("R", bound="Remarks")


class Remarks(msgspec.Struct, frozen=True, kw_only=True):
    """What is said about a policy, in the fields that an export's description and a descriptor share."""

    built_in: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    not_seen: str = ""
    accepted: tuple[str, ...] = ()
    acts_as: Literal["training", "inference"] | None = None
    controller: Controller | None = None

    def onto(self, bundle: Bundle, options: Options) -> Bundle:
        """The bundle with these remarks. A doubt that they record as accepted is not raised again."""
        if self.acts_as and options.act_as not in (None, self.acts_as):
            raise OptionError(
                f"The policy was extracted with --act-as {self.acts_as}, and holds only that action.",
                "Leave the option out, or give the checkpoint that it came from.",
            )
        fits = self.controller is not None and self.controller.fits(bundle.graph.action.shape)
        built_in, notes = (tuple(map(printable, texts)) for texts in (self.built_in, self.notes))
        return replace(
            bundle,
            built_in=tuple(dict.fromkeys((*bundle.built_in, *built_in))),
            notes=tuple(dict.fromkeys((*notes, *bundle.notes))),
            not_seen=printable(self.not_seen) or bundle.not_seen,
            doubts=tuple(
                doubt for doubt in bundle.doubts if not (doubt.name in self.accepted and doubt.seen in notes)
            ),
            accepted=tuple(map(printable, self.accepted)),
            acts_as=self.acts_as,
            controller=self.controller if fits else None,
            lacks_head=bundle.lacks_head and not self.not_seen,
        )


def decode_description(text: str | bytes, kind: type[R], path: Path) -> R:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise UnsupportedError(
            f"The description in {path} cannot be read: {error}.",
            "If a newer rebuild wrote the file, upgrade.",
        ) from None
