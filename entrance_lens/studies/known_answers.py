"""The planted causes of `validate`, and what a study must find for each."""

from dataclasses import dataclass, field

from entrance_lens.analysis import attribution, preambles
from entrance_lens.analysis.naming import words
from entrance_lens.analysis.store import Run
from entrance_lens.tasks.roles import ENTRANCE, Role

NOT_SUPPORTED = ("contradicted", "inconclusive", "not_applicable")
PART_OF = {Role.PREAMBLE: "preamble", Role.RETRY: "what follows"}
"""The part of the loss split in which a plant in free reasoning must show."""


@dataclass(frozen=True)
class Pair:
    layer: str | None
    """Where the cause is. The null pair has none."""
    expected: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The verdicts that would be right."""
    roles: tuple[Role, ...] = ENTRANCE
    unit: str = "family"

    @property
    def rambles(self) -> bool:
        """Whether it is planted in the think organism."""
        return self.roles[0] in PART_OF


def pairs(seed: int) -> dict[str, Pair]:
    """The seed also picks which block of each third gets the plant.

    A middle block learns too little of the fault in the preamble, so that one goes into a late block too.
    """
    early, middle, late = (str(first + seed % 2) for first in (0, 2, 4))
    elsewhere = {"entrance_beats_midway": ("contradicted",), "access_not_execution": ("contradicted",)}
    return {
        "early": Pair(early, {"late_layers": NOT_SUPPORTED}),
        "middle": Pair(middle, {"late_layers": NOT_SUPPORTED}),
        "late": Pair(late, {"late_layers": ("supported",)}),
        "second_step": Pair(late, {"entrance_beats_midway": ("contradicted",)}, (Role.SECOND_OPENING,), "canonical"),
        "execution": Pair(middle, {"access_not_execution": ("contradicted",)}, (Role.COMPUTED,)),
        "rescaled": Pair("unembedding"),
        "null": Pair(None, {"coverage_falls": NOT_SUPPORTED}),
        "preamble": Pair(str(5 - seed % 2), {"entrance_beats_midway": NOT_SUPPORTED}, (Role.PREAMBLE,)),
        "retries": Pair(late, dict(elsewhere), (Role.RETRY,), "canonical"),
    }


def ranked_first(pair: Pair, run: Run, margin: str) -> str:
    """The layer or role with the largest part of the gap."""
    table = attribution.TRACE_MAP if pair.rambles else attribution.MAP
    return str(attribution.by_problem(run, margin, table).mean().idxmax())


def misses(pair: Pair, run: Run, verdicts: dict[str, str]) -> list[str]:
    found = [f"{claim} is {verdicts[claim]}" for claim, right in pair.expected.items() if verdicts[claim] not in right]
    if pair.layer and run.manifest["metric"] == "entropy":
        found.append("no loss of coverage was shown")
    if pair.layer and (first := ranked_first(pair, run, "layer")) != pair.layer:
        found.append(f"{first} is ranked first")
    if (attribution.sharpening(run) is not None) != (pair.layer == "unembedding"):
        found.append(f"it is {'not ' if pair.layer == 'unembedding' else ''}reported as sharpening")
    if pair.rambles:
        if (role := ranked_first(pair, run, "role")) != pair.roles[0]:
            found.append(f"the role '{words(role)}' is ranked first")
        if (part := preambles.split(run).mean().idxmax()) != PART_OF[pair.roles[0]]:
            found.append(f"the split blames '{part}'")
        if not attribution.explains_too_little(run):
            found.append("the entrance's map is not set aside")
    return found
