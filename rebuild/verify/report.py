"""What `verify` found, and the verdict that follows from it. This is also the layout of its JSON."""

from typing import Literal

from msgspec import Struct

from rebuild.checking.agreement import Agreement
from rebuild.errors import listed_with_and

Verdict = Literal["match", "within rounding", "mismatch", "inconclusive", "not compared"]

BUNDLE, LIBRARY, RECORDING = "bundle", "library", "recording"
FILE = "file"
"""What the report calls another tool's export, as the reference."""
SOURCE = "source"
"""What it calls the user's own class."""


class Sample(Struct):
    name: str
    rows: int = 0
    saturated: int = 0
    """Rows in which every element of the reference's action is at a bound, or is not a number."""


class OutputScore(Struct):
    """One output of one subject, over all samples."""

    subject: str
    output: str
    reference: str
    rows: int = 0
    largest_error: float = 0.0
    wrong: int = 0
    near_ties: int = 0
    wrong_in: list[str] = []
    """The names of the samples with a wrong row."""
    moved: int = 0
    """Rows that differ, but no further than the rounding of the weights explains."""

    def add(self, sample: str, result: Agreement) -> None:
        self.rows += result.rows
        self.largest_error = max(self.largest_error, result.largest_error)
        self.wrong += result.wrong
        self.near_ties += result.near_ties
        self.moved += result.moved
        if result.wrong and sample not in self.wrong_in:
            self.wrong_in.append(sample)

    @property
    def verdict(self) -> Verdict:
        whole = Agreement(self.output, self.rows, self.largest_error, self.wrong, self.near_ties)
        if not whole.holds:
            return "mismatch" if self.wrong else "inconclusive"
        return "within rounding" if self.moved else "match"


class Problem(Struct):
    """Why an export fails, whatever its actions are."""

    subject: str
    problem: str
    advice: str


class Report(Struct, kw_only=True):
    verdict: Verdict = "not compared"
    conclusion: str = ""
    reference: str
    reference_description: str
    tolerance: float
    samples: list[Sample] = []
    comparisons: list[OutputScore] = []
    returns: dict[str, list[float]] = {}
    problems: list[Problem] = []
    notes: list[str] = []

    def conclude(self, is_constant: bool, is_rounded: bool, loses: bool, acts_otherwise: bool) -> None:
        """`is_constant` says that the reference gave one action in all rows, and no scores that vary.
        `loses` says that the bundle's rounded weights clearly earn less than the library does.
        `acts_otherwise` says that the bundle is not meant to give the action of the exported file."""
        self.verdict, self.conclusion = self._judge(is_constant, is_rounded)
        differing = [score.subject for score in self.comparisons if score.wrong]
        if acts_otherwise and differing == [BUNDLE] and not self.problems:
            self.verdict = "inconclusive"
            self.conclusion = (
                f"The bundle differs from the {self.reference}, as it may: it was extracted with --act-as "
                "training, and inference gives another action. Compare it with a recording of training, or "
                "verify a bundle that was extracted with --act-as inference."
            )
        elif loses and self.verdict != "mismatch":
            self.verdict = "mismatch"
            self.conclusion = (
                "With its rounded weights, the bundle earns less than the library. Leave out --weights."
            )

    def _judge(self, is_constant: bool, is_rounded: bool) -> tuple[Verdict, str]:
        is_recorded = self.reference == RECORDING
        more = "Record more varied steps." if is_recorded else "Try real observations, with --env."
        failed = [problem.subject for problem in self.problems]
        wrong = [score for score in self.comparisons if score.verdict == "mismatch"]
        if wrong or failed:
            excuse = " by more than its rounded weights explain" if is_rounded else ""
            differing = [
                f"{score.subject} differs from the {score.reference} ({score.output}, {score.wrong} of "
                f"{score.rows} rows){excuse if score.reference != BUNDLE else ''}"
                for score in wrong
            ]
            return "mismatch", "; ".join([*differing, *(f"{name} fails" for name in failed)]) + "."
        if not self.comparisons:
            advice = "Name an export, or pass --against, to compare it."
            return "not compared", f"The bundle loads and acts. {advice}"
        if all(sample.saturated == sample.rows for sample in self.samples):
            return "inconclusive", (
                "Every action is saturated, which proves nothing: a wrong policy could be at these bounds. "
                + more
            )
        if is_constant:
            return "inconclusive", (
                "The reference gave the same action in every row, which proves nothing: a wrong policy could "
                "give it too. " + more
            )
        if unsure := [score.subject for score in self.comparisons if score.verdict == "inconclusive"]:
            names = listed_with_and(unsure)
            return "inconclusive", f"Most rows of {names} are near-ties, which prove nothing."
        if any(score.moved for score in self.comparisons):
            exports = [score.subject for score in self.comparisons if score.subject != BUNDLE]
            return "within rounding", (
                f"The bundle differs from the {self.reference} by no more than its rounded weights explain."
                + (f" The exports agree with it: {listed_with_and(exports)}." if exports else "")
            )
        subjects = list(dict.fromkeys(score.subject for score in self.comparisons))
        verb = "agrees" if len(subjects) == 1 else "agree"
        return "match", f"{listed_with_and(subjects)} {verb} with the {self.reference}."
