"""Known answers: plant a cause in the organism, run the ordinary study, and see whether it is recovered."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from entrance_lens import folders
from entrance_lens.analysis import attribution, store
from entrance_lens.analysis.claims import verdicts
from entrance_lens.analysis.intervals import UNDEFINED, Estimate, mean, ratio
from entrance_lens.analysis.store import Run
from entrance_lens.hooks import ENTRANCE, Role, WeightBlend, branches
from entrance_lens.models.checkpoint import Checkpoint, load_checkpoint, save
from entrance_lens.probes import metrics
from entrance_lens.probes.attribution import layer_sites
from entrance_lens.probes.cases import Case
from entrance_lens.probes.weights import distance
from entrance_lens.progress import bar, silenced
from entrance_lens.studies.api import execute
from entrance_lens.studies.study import Study
from entrance_lens.tasks.countdown import Countdown
from entrance_lens.tasks.format import load_format
from entrance_lens.tasks.generator import generate
from entrance_lens.training import plants

MARKER = "validation.json"
BASE = "organism:base"
CERTIFIED_SHARE = 0.7
RESCALING = 3.0
NOT_SUPPORTED = ("contradicted", "inconclusive", "not_applicable")


@dataclass(frozen=True)
class Size:
    problems: int
    traces: int
    drift_steps: int
    plant_steps: int
    pairs: tuple[str, ...]


FULL = Size(64, 6000, 150, 60, ("early", "middle", "late", "second_step", "execution", "rescaled", "null"))
QUICK = Size(24, 3000, 100, 40, ("early", "late", "rescaled", "null"))


@dataclass(frozen=True)
class Pair:
    layer: str | None
    """Where the cause is. The null pair has none."""
    expected: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The verdicts that would be right."""
    roles: tuple[Role, ...] = ENTRANCE
    unit: str = "family"


def pairs(seed: int) -> dict[str, Pair]:
    """The seed also picks which block of each third gets the plant."""
    early, middle, late = (str(first + seed % 2) for first in (0, 2, 4))
    return {
        "early": Pair(early, {"late_layers": NOT_SUPPORTED}),
        "middle": Pair(middle, {"late_layers": NOT_SUPPORTED}),
        "late": Pair(late, {"late_layers": ("supported",)}),
        "second_step": Pair(late, {"entrance_beats_midway": ("contradicted",)}, (Role.SECOND_OPENING,), "canonical"),
        "execution": Pair(middle, {"access_not_execution": ("contradicted",)}, (Role.COMPUTED,)),
        "rescaled": Pair("unembedding"),
        "null": Pair(None, {"coverage_falls": NOT_SUPPORTED}),
    }


@dataclass(frozen=True)
class Outcome:
    seed: int
    pair: str
    planted: str | None
    gap: Estimate
    restored: Estimate
    """The share of the gap that swapping the planted site back restores."""
    certified: bool
    ranked_first: str
    verdicts: dict[str, str]
    on_trial: list[str]
    """The claims whose right verdict is known."""
    misses: list[str]


def validate(out: Path, *, quick: bool, seeds: range) -> list[Outcome]:
    """Every pair of every seed. Checkpoints and runs stay in `out`, and the same call resumes."""
    size, outcomes = QUICK if quick else FULL, []
    with folders.claim(out, MARKER):
        settings = json.loads(json.dumps(asdict(size)))
        if (out / MARKER).exists():
            folders.require_same(out, "validation", json.loads((out / MARKER).read_text("utf-8"))["size"], settings)
        record = {"format_version": store.FORMAT_VERSION, "size": settings}
        store.write_json(out / MARKER, record)
        with bar("planting and studying", len(seeds) * len(size.pairs)) as advance, silenced():
            for seed in seeds:
                nursery = _Nursery(out / f"seed-{seed}", size, seed)
                for name in size.pairs:
                    outcomes.append(nursery.study(name))
                    store.write_json(out / MARKER, record | {"outcomes": list(map(asdict, outcomes))})
                    advance(1)
    return outcomes


def passed(outcomes: list[Outcome]) -> bool:
    """A plant that is not certified is no known answer, so it is reported and not judged. Some must be certified."""
    judged = [outcome for outcome in outcomes if outcome.certified or outcome.planted is None]
    return any(outcome.certified for outcome in judged) and not any(outcome.misses for outcome in judged)


class _Nursery:
    """One seed's checkpoints, trained on the CPU when they are first needed."""

    def __init__(self, folder: Path, size: Size, seed: int) -> None:
        self.folder, self.size, self.seed = folder, size, seed
        self.task, self.base = Countdown(load_format("steps")), load_checkpoint(BASE, device="cpu")
        self.traces = cache(lambda: plants.draw_traces(self.task, self.base.codec, size.traces, seed))
        self.drifted = self._kept("null", lambda: plants.drift(self.base, self.traces(), size.drift_steps, seed))

    def study(self, name: str) -> Outcome:
        pair = pairs(self.seed)[name]
        planted = self._kept(name, lambda: self._plant(pair))
        settings = {
            "base": BASE,
            "rl": planted.name,
            "problems": self.size.problems,
            "unit": pair.unit,
            "probes": "attribution,likelihood,weights,blends",
            "seed": self.seed,
            "device": "cpu",
            "out": self.folder / "runs" / name,
        }
        run = execute(Study.parse(settings, "validate"), figures=False)
        gap, restored = self._certificate(pair, planted, run.manifest["study"]["samples"])
        first = str(attribution.by_problem(run, "layer").mean().idxmax())
        found: dict[str, str] = {claim: verdict.verdict for claim, verdict in verdicts(run).items()}
        certified = gap.low > 0 and restored.estimate >= CERTIFIED_SHARE
        misses = _misses(pair, run, first, found)
        return Outcome(self.seed, name, pair.layer, gap, restored, certified, first, found, list(pair.expected), misses)

    def _kept(self, name: str, make: Callable[[], Any]) -> Checkpoint:
        if not (path := self.folder / "checkpoints" / name).exists():
            model = make()
            with folders.atomic(path) as partial:
                save(model, self.base.codec.tokenizer, partial)
        return load_checkpoint(path, device="cpu")

    def _plant(self, pair: Pair) -> Any:
        if pair.layer is None or not pair.layer.isdigit():
            return plants.rescale(self.drifted, RESCALING)
        reach = min(distance(self.base, self.drifted, branches([block])) for block in range(self.base.network.blocks))
        fault = plants.blur if Role.COMPUTED in pair.roles else plants.habit(self.base.codec)
        steps = self.size.plant_steps
        return plants.plant(self.drifted, self.traces(), int(pair.layer), pair.roles, fault, reach, steps, self.seed)

    def _certificate(self, pair: Pair, planted: Checkpoint, samples: int) -> tuple[Estimate, Estimate]:
        """From exact coverage and one weight swap, with no use of the attribution that is on trial."""
        cases = [Case(self.task, p, self.base.codec) for p in generate(self.task, self.size.problems, self.seed)]
        metric, sampling = metrics.coverage(pair.unit, samples), self.task.format.sampling
        swaps = [[WeightBlend(self.base, layer_sites(pair.layer))]] if pair.layer else []
        (before,) = metrics.measure(self.base, cases, metric, sampling, [[]])
        after, *swapped = metrics.measure(planted, cases, metric, sampling, [[], *swaps])
        return mean(before - after), ratio(swapped[0] - after, before - after) if swapped else UNDEFINED


def _misses(pair: Pair, run: Run, first: str, found: dict[str, str]) -> list[str]:
    misses = [f"{claim} is {found[claim]}" for claim, right in pair.expected.items() if found[claim] not in right]
    if pair.layer and run.manifest["metric"] != "coverage":
        misses.append("no loss of coverage was shown")
    if pair.layer and first != pair.layer:
        misses.append(f"{first} is ranked first")
    if (attribution.sharpening(run) is not None) != (pair.layer == "unembedding"):
        misses.append(f"it is {'not ' * (pair.layer == 'unembedding')}reported as sharpening")
    return misses
