"""Known answers: plant a cause in an organism, run the ordinary study, and see whether it is recovered."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from entrance_lens import folders
from entrance_lens.errors import InputError
from entrance_lens.probes.built_in import verdicts
from entrance_lens.progress import bar, silenced
from entrance_lens.runs import store
from entrance_lens.stats.intervals import Estimate
from entrance_lens.studies.api import execute
from entrance_lens.studies.known_answers import Pair, direction_cosines, misses, pairs, ranked_first, shares
from entrance_lens.studies.planted_models import Nursery, Size
from entrance_lens.studies.study import Study

MARKER = "validation.json"
CERTIFIED_SHARE = 0.7
FULL = Size(64, 6000, 150, 60, tuple(pairs(0)))
QUICK = Size(24, 3000, 100, 40, ("early", "late", "rescaled", "null"))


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
    decoy_nats: Estimate
    shares: dict[str, Estimate]
    """Where there is a decoy, the map's share of the gap for it and for the cause. For a fork, its own shares."""
    cosines: dict[str, float]
    """For a plant of rank one, with the directions that were found."""


def validate(out: Path, *, quick: bool, seeds: range, only: Sequence[str] = ()) -> list[Outcome]:
    """Every pair of every seed, or `only` these. Checkpoints, runs and outcomes stay in `out`, and a call resumes."""
    size = QUICK if quick else FULL
    outcomes = []
    if unknown := [name for name in only if name not in FULL.pairs]:
        raise InputError(f"No pair is called '{unknown[0]}'. They are: {', '.join(FULL.pairs)}.")
    with folders.claim(out, MARKER):
        settings = json.loads(json.dumps(asdict(size)))
        record: dict[str, Any] = {"format_version": store.FORMAT_VERSION, "size": settings, "outcomes": []}
        if (out / MARKER).exists():
            record |= json.loads((out / MARKER).read_text("utf-8"))
            folders.require_same(out, "validation", record["size"] | {"pairs": None}, settings | {"pairs": None})
        store.write_json(out / MARKER, record)
        with bar("planting and studying", len(seeds) * len(only or size.pairs)) as advance, silenced():
            for seed in seeds:
                nursery = cache(partial(Nursery, out / f"seed-{seed}", size, seed))
                for name in only or size.pairs:
                    pair = pairs(seed)[name]
                    outcomes.append(_study(nursery(pair.organism), name, pair))
                    others = [kept for kept in record["outcomes"] if (kept["seed"], kept["pair"]) != (seed, name)]
                    record["outcomes"] = [*others, asdict(outcomes[-1])]
                    store.write_json(out / MARKER, record)
                    advance(1)
    return outcomes


def passed(outcomes: list[Outcome]) -> bool:
    """A plant that is not certified is no known answer, so it is reported and not judged. Some must be certified."""
    judged = [outcome for outcome in outcomes if outcome.certified or outcome.planted is None]
    return any(outcome.certified for outcome in judged) and not any(outcome.misses for outcome in judged)


def _study(nursery: Nursery, name: str, pair: Pair) -> Outcome:
    """Plant the pair's cause, run the study on it, and judge what the study found."""
    planted = nursery.planted(name, pair)
    settings = {
        "base": nursery.base.name,
        "rl": planted.name,
        "problems": nursery.problem_file(name, pair),
        "samples": nursery.samples,
        "unit": pair.unit,
        "probes": pair.probes,
        "seed": nursery.seed,
        "device": "cpu",
        "out": nursery.folder / "runs" / name,
    }
    run = execute(Study.parse(settings, "validate"), figures=False)
    gap, restored = nursery.certificate(pair, planted)
    found: dict[str, str] = {claim: verdict.verdict for claim, verdict in verdicts(run).items()}
    nats = nursery.decoy_nats(pair)
    certified = gap.low > 0 and (bool(pair.everywhere) or restored.estimate >= CERTIFIED_SHARE)
    certified &= not pair.decoy or nats.estimate >= pair.decoy.least_nats
    cosines = direction_cosines(run, nursery.direction(pair, planted)) if pair.describes == "direction" else {}
    judged = (ranked_first(pair, run), found, list(pair.expected), misses(pair, run, found, cosines))
    return Outcome(nursery.seed, name, pair.layer, gap, restored, certified, *judged, nats, shares(pair, run), cosines)
