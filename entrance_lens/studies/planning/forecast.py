"""What a study will take, from the models' shapes, a few of its problems and a few timed steps.

Tokens are counted at full depth, so a variant that starts halfway up counts for half. In free reasoning a short trial
finds the samples' length. Without one, each is taken to reach the length limit, so the tokens are an upper bound.
A study with no budget is taken to stop at `PATIENCE` tokens.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from entrance_lens.engine import budget
from entrance_lens.engine.budget import Costs
from entrance_lens.engine.cache import Room
from entrance_lens.models.checkpoint import choose_dtype
from entrance_lens.models.pair import SMALL_PARAMETERS
from entrance_lens.pool import on_threads
from entrance_lens.probes.inputs.exact import Case
from entrance_lens.probes.probe import Cost
from entrance_lens.studies.length import PATIENCE
from entrance_lens.studies.planning.jobs import SAMPLES
from entrance_lens.studies.planning.timing import time_a_byte, time_a_token, try_samples
from entrance_lens.studies.resolve import Resolved

PROBLEMS_READ = 64
"""Problems differ tenfold in their numbers of solutions, so a few would give a poor mean."""
UNSHARED = 0.45
"""The share of a finite format's sampled tokens that no other sample has after the same prefix."""
LIBRARY_BYTES = 0.62e9
START_AND_REPORT_SECONDS = 25
LIVE_SHARE = 0.5
"""Of the rows that start together, about so many are still going, on average."""
USUAL_LENGTH = 1000
NOTABLE_SHARE = 0.03
CARD_GIB, CARD_FREE_BYTES = 80, 78 * 2**30
"""The GPU that a plan made on a CPU speaks of, and what its driver leaves free."""


@dataclass(frozen=True)
class Forecast:
    tokens: float
    peak_bytes: float
    """Of one process on a CPU, and of the device otherwise."""
    blend_bytes: float
    """What blends add. They are skipped if the checkpoints barely solve the problems."""
    seconds: float
    upper_bound: bool
    not_counted: tuple[str, ...] = ()
    """The probes that state no cost."""

    by_probe: Mapping[str, float] = field(default_factory=dict)
    """Seconds, the most first."""
    rows_at_once: Mapping[int, int] = field(default_factory=dict)
    """How many samples the working memory holds, by their length in tokens."""
    need_a_gap: tuple[str, ...] = ()
    """The probes that do less if the samples show no gap."""
    rows_on_a_card: Mapping[int, int] | None = None
    """As `rows_at_once` on an idle 80 GiB GPU, where a large model is planned on a CPU. Empty if it does not fit."""

    def __str__(self) -> str:
        more = (self.peak_bytes + self.blend_bytes) / 1e9
        blending = f", and {more:.2f} GB if blends are measured" if self.blend_bytes > self.peak_bytes / 20 else ""
        tokens, time = f"{float(f'{self.tokens:.2g}'):,.0f} tokens", _duration(self.seconds)
        work = f"at most {tokens}, which take about {time}" if self.upper_bound else f"about {tokens} and {time}"
        return f"forecast: {work}; peak memory {self.peak_bytes / 1e9:.2f} GB{blending}" + (
            f"; not counting {', '.join(self.not_counted)}" if self.not_counted else ""
        )

    def details(self) -> list[str]:
        notable = {name: own for name, own in self.by_probe.items() if own >= NOTABLE_SHARE * self.seconds}
        lines = [f"samples at once: {_rows(self.rows_at_once)}"]
        if self.rows_on_a_card is not None:
            held = _rows(self.rows_on_a_card) or "none, since the weights and working memory exceed it"
            lines.append(f"on an idle {CARD_GIB} GiB GPU they would be {held}; all else here is for this CPU")
        times = ", ".join(f"{name} {_duration(own)}" for name, own in notable.items())
        lines.append(f"time by probe: {times or 'little'}")
        if costly := [name for name in notable if name != SAMPLES.name][:2]:
            saved = sum(notable[name] for name in costly) / self.seconds
            lines.append(
                f"to save {saved:.0%} of it, leave {' and '.join(costly)} out of --probes; they can be added later"
            )
        if skippable := [name for name in notable if name in self.need_a_gap]:
            lines.append(f"these take less if the samples show no gap: {', '.join(skippable)}")
        return lines


def _rows(by_length: Mapping[int, int]) -> str:
    return ", ".join(f"{rows:,} of {tokens:,} tokens" for tokens, rows in by_length.items())


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} h" if seconds > 7200 else f"{seconds / 60:.1f} min"


@dataclass(frozen=True)
class Sizes:
    """What a probe's cost is reckoned from. The first five are for one problem, in tokens."""

    prompt: float
    completion: float
    entrances: float
    solutions: float
    metric: float
    """The tree that the layer probes teacher-force."""
    samples: int
    checkpoints: int
    members: int
    blocks: int
    heads: int
    instructions: int
    both_ways: int
    """2 if scoring is done both with top-p and without, and otherwise 1."""
    enumerable: bool
    is_exact: bool
    traces: int
    maps_outcomes: bool
    probes: Collection[str]

    @property
    def draw(self) -> float:
        """All of one checkpoint's samples."""
        return self.samples * self.completion

    def arms(self, count: float) -> Cost:
        """So many interventions on one model."""
        return Cost(scored=count * self.solutions) if self.is_exact else Cost(count * self.draw)


def forecast(resolved: Resolved) -> Forecast:
    if not resolved.length.is_budget:
        resolved = resolved.with_limit(max(resolved.sampling.max_new_tokens, min(resolved.length.most, PATIENCE)))
    study, model = resolved.study, resolved.last.skeleton
    costs, on_cpu = Costs(model.config, resolved.dtype.itemsize), resolved.device.type == "cpu"
    weights, limit = resolved.parameters * costs.itemsize, resolved.sampling.max_new_tokens
    on_first_device = min(2, len(resolved.sources)) * weights / len(resolved.devices)
    allowed = study.memory * 1e9 if study.memory else budget.default_bytes(resolved.device, on_first_device)
    room = _sampling_room(costs, resolved.device, allowed, limit, study.choose_threads())
    most = room.most_rows

    problems = min(len(resolved.problems), resolved.unit_size)
    at_once = _rows_at_once(room)
    rows = min(problems * study.samples, max(at_once.values()))
    cases = [Case(resolved.task, problem, resolved.codec) for problem in resolved.problems[:PROBLEMS_READ]]
    prompts, is_free = [case.prompt for case in cases], not resolved.measuring.is_exact
    with on_threads(study.choose_threads()):
        token = time_a_token(resolved, prompts[0], usual := max(1, int(LIVE_SHARE * rows)))
        byte = time_a_byte(resolved.device)
        tried = try_samples(resolved, prompts, token) if is_free else None
        # Where a few samples are far longer than the rest, most steps have few rows, and a token costs more.
        if tried and (live := problems * study.samples * tried.tokens / tried.longest) < usual / 2:
            token = time_a_token(resolved, prompts[0], max(1, int(live)))
    sizes = _sizes(resolved, cases, tried.tokens if tried else limit)
    known = {name: probe.cost(sizes) for name, probe in resolved.probes.items() if probe.cost}

    tree = max(sizes.solutions, sizes.entrances)
    working = [rows * room.row_bytes(limit), min(problems * tree, most) * costs.scored_token]
    if "attribution" in resolved.probes:
        working.append(min(5 * problems * tree, most) * costs.gradient_token(recomputed=False))
    windows = ("sweeps" in resolved.probes) / 3
    peak = LIBRARY_BYTES * on_cpu + (2 + windows) * weights + min(room.bytes, max(working))
    blends = (1 - windows) * weights * ("blends" in resolved.probes)

    attention = sizes.completion / 2 * room.token_bytes * byte
    share = len(resolved.problems) / (study.workers or 1)
    by_probe = {
        name: share * (own.scored * token.scored + own.sampled * (token.sampled + attention))
        for name, own in known.items()
    }
    return Forecast(
        len(resolved.problems) * sum(own.sampled + own.scored for own in known.values()),
        peak,
        blends,
        sum(by_probe.values()) + START_AND_REPORT_SECONDS,
        is_free and not tried,
        tuple(name for name, probe in resolved.probes.items() if not probe.cost),
        dict(sorted(by_probe.items(), key=lambda item: -item[1])),
        at_once,
        tuple(name for name, own in known.items() if own.needs_a_gap),
        _rows_on_a_card(resolved) if on_cpu and resolved.parameters >= SMALL_PARAMETERS else None,
    )


def _rows_on_a_card(resolved: Resolved) -> dict[int, int]:
    """For a plan that is made away from the GPUs, as on a cluster's login node."""
    study, card, sources = resolved.study, torch.device("cuda"), list(resolved.sources.values())
    costs = Costs(resolved.last.skeleton.config, choose_dtype(study.dtype, card, sources).itemsize)
    free = CARD_FREE_BYTES - min(2, len(sources)) * resolved.parameters * costs.itemsize
    allowed = study.memory * 1e9 if study.memory else budget.GPU_SHARE * free
    room = _sampling_room(costs, card, allowed, resolved.sampling.max_new_tokens)
    return _rows_at_once(room) if 0 < allowed <= free else {}


def _rows_at_once(room: Room) -> dict[int, int]:
    return {tokens: room.rows_of(tokens) for tokens in (min(USUAL_LENGTH, room.max_new_tokens), room.max_new_tokens)}


def _sampling_room(costs: Costs, device: torch.device, allowed: float, limit: int, threads: int = 1) -> Room:
    """That of unedited sampling, in these bytes of working memory."""
    most = budget.most_tokens(device, threads)
    return Room(allowed, costs.config.num_hidden_layers * costs.keys_and_values, costs.sampled_logits, most, limit)


def _sizes(resolved: Resolved, cases: Sequence[Case], written: float) -> Sizes:
    study, config = resolved.study, resolved.last.config
    prompt, limit = float(np.mean([len(case.prompt.ids) for case in cases])), resolved.sampling.max_new_tokens
    if not resolved.measuring.is_exact:
        entrances = prompt + 2 * min(study.traces, study.samples / 2) * (written / 4 + 16)
        completion, solutions, metric = float(written), 2 * entrances, entrances
    else:
        trees = ([len(c.entrance_tree), len(c.solution_tree), c.solution_tree.lengths.mean()] for c in cases)
        entrances, solutions, length = np.mean(list(trees), axis=0).tolist()
        completion, metric = UNSHARED * min(length, limit), entrances if study.attribute == "entropy" else solutions
    return Sizes(
        *(prompt, completion, entrances, solutions, metric),
        samples=study.samples,
        checkpoints=len(resolved.sources),
        members=resolved.last.members or 1,
        blocks=config.num_hidden_layers,
        heads=config.num_attention_heads,
        instructions=len(resolved.task.format.diversity_prompts),
        both_ways=1 + resolved.sampling.cuts,
        enumerable=resolved.enumerable,
        is_exact=resolved.measuring.is_exact,
        traces=min(study.traces, study.samples),
        maps_outcomes=study.attribute != "entropy",
        probes=resolved.probes.keys(),
    )
