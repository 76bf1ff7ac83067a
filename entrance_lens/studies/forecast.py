"""What a study will take. Its memory is planned from the models' shapes, and its time is scaled from a trial.

The trial is the study itself, on a few of its problems. In free text a step that samples is not run in it: the step
says how many samples it draws, and the checkpoints' own have shown what one takes.
"""

import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import psutil
import torch

from entrance_lens.engine import budget
from entrance_lens.engine.budget import Costs
from entrance_lens.engine.cache import Room
from entrance_lens.errors import InputError
from entrance_lens.measuring.cases import Case, Tables
from entrance_lens.models.checkpoint import choose_dtype, dtype_name
from entrance_lens.models.pair import SMALL_PARAMETERS
from entrance_lens.pool import Resources, open_pool
from entrance_lens.probes.probe import labels_probed
from entrance_lens.progress import silenced
from entrance_lens.runs.store import MissingTable
from entrance_lens.studies.comparison import Comparison
from entrance_lens.studies.record import study_manifest
from entrance_lens.studies.resolve import PATIENCE, USUAL_TRACE, Resolved
from entrance_lens.studies.runner import Job, Runner

TRIAL_ROWS = {"small": 512, "large": 64}
"""The samples of each checkpoint in a trial on a CPU. On a GPU they are as many as run at once."""
LEAST_PROBLEMS = 3
"""One selects, and two judge."""
TRIAL_PARAMETERS = 1e9
"""A larger checkpoint is not tried on a CPU."""
LIBRARY_BYTES = 0.62e9
START_AND_REPORT_SECONDS = 25
NOTABLE_SHARE = 0.03
CARD = torch.device("cuda")
CARD_GIB = 80
CARD_FREE_BYTES = 78 * 2**30
"""The GPU that a plan made on a CPU speaks of, and what its driver leaves free."""


@dataclass(frozen=True)
class MemoryPlan:
    peak_bytes: float
    """At most, of one process on a CPU and of the device otherwise."""
    rows_at_once: Mapping[int, int]
    """How many samples the working memory holds, by their length in tokens."""
    fits_here: bool = True
    is_for_a_card_too: bool = False
    """Whether it is of a large model on a CPU."""
    on_a_card: "MemoryPlan | None" = None
    """Then the same on an idle 80 GiB GPU, if it fits there."""

    def lines(self) -> Iterator[str]:
        yield f"samples at once: {_rows(self.rows_at_once)}"
        if not self.fits_here:
            yield "the study does not fit this machine's memory"
        if self.is_for_a_card_too:
            held = _rows(self.on_a_card.rows_at_once) if self.on_a_card else "none, since the study does not fit"
            yield f"on an idle {CARD_GIB} GiB GPU they would be {held}; all else here is for this CPU"


def _rows(by_length: Mapping[int, int]) -> str:
    return ", ".join(f"{rows:,} of {tokens:,} tokens" for tokens, rows in by_length.items())


def plan_memory(resolved: Resolved) -> MemoryPlan:
    """It needs no weights, and refuses a study that cannot fit. One with no budget is taken to stop at `PATIENCE`."""
    if resolved.device.type == "cuda":
        free = sum(map(budget.free_bytes, resolved.devices)) + _already_there(resolved)
        on_cards = _on_gpus(resolved, resolved.dtype, free, len(resolved.devices))
        return on_cards or _refuse(resolved, f"the {free / 1e9:.0f} GB that are free on the GPU", resolved.dtype)
    weights = resolved.parameters * resolved.dtype.itemsize
    held = weights * (3 if len(resolved.sources) > 1 else 1)
    working = resolved.study.memory * 1e9 if resolved.study.memory else budget.CPU_BYTES
    here = MemoryPlan(LIBRARY_BYTES + held + working, _rows_at_once(resolved, resolved.device, resolved.dtype, working))
    if resolved.parameters < SMALL_PARAMETERS:
        return here
    # A plan may be made away from the GPUs, as on a cluster's login node.
    dtype = choose_dtype(resolved.study.dtype, CARD, list(resolved.sources.values()))
    on_a_card = _on_gpus(resolved, dtype, CARD_FREE_BYTES)
    total = psutil.virtual_memory().total
    if here.peak_bytes > total and not on_a_card:
        _refuse(resolved, f"this machine's {total / 1e9:.0f} GB, nor an idle {CARD_GIB} GiB GPU", dtype)
    return replace(here, on_a_card=on_a_card, is_for_a_card_too=True, fits_here=here.peak_bytes <= total)


def _already_there(resolved: Resolved) -> int:
    """The bytes of loaded models, which a study shares."""
    there = [source for source in resolved.sources.values() if source.device == resolved.device]
    return len(there) * resolved.parameters * resolved.dtype.itemsize


def _on_gpus(resolved: Resolved, dtype: torch.dtype, free: float, cards: int = 1) -> MemoryPlan | None:
    """Under a blend of every weight, which is the most that a study holds. None if one long sample has no room."""
    weights = resolved.parameters * dtype.itemsize
    left = free - min(2, len(resolved.sources)) * weights
    blend = weights if len(resolved.sources) > 1 else 0
    if blend > budget.BLEND_SHARE * left and cards == 1:  # Its blocks are then written over the recipient's.
        outside = (resolved.last.skeleton.get_input_embeddings(), resolved.last.skeleton.get_output_embeddings())
        blend = sum(layer.weight.numel() for layer in outside) * dtype.itemsize
    spare = (left - blend) / cards  # All keys and values are on the first card.
    working = resolved.study.memory * 1e9 if resolved.study.memory else budget.GPU_SAMPLING_SHARE * spare
    room = _room(resolved, CARD, dtype, working)
    if not room.row_bytes(room.max_new_tokens) <= room.bytes or working > spare:
        return None
    return MemoryPlan(free / cards - spare + working, _rows_at_once(resolved, CARD, dtype, working))


def _refuse(resolved: Resolved, where: str, dtype: torch.dtype) -> NoReturn:
    raise InputError(
        f"This study does not fit {where}. A checkpoint takes {resolved.parameters * dtype.itemsize / 1e9:.0f} GB in "
        f"{dtype_name(dtype)}, and a study holds two, a blend and its samples. Use --dtype bfloat16, "
        "more GPUs with --device-map auto, or a lower --max-new-tokens or --memory."
    )


def _room(resolved: Resolved, device: torch.device, dtype: torch.dtype, working: float) -> Room:
    """For sampling in these bytes of working memory, beside the keys of one unit's prompts, which are held twice."""
    limit = resolved.sampling.max_new_tokens
    if not resolved.length.is_budget:
        limit = max(limit, min(resolved.length.most, PATIENCE))
    costs = Costs(resolved.last.skeleton.config, dtype.itemsize)
    token_bytes = costs.config.num_hidden_layers * costs.keys_and_values
    lengths = [len(case.prompt.ids) for case in resolved.cases()[: resolved.unit_size]]
    prompts = 2 * min(len(lengths) * max(lengths) * token_bytes, working / 8)
    most_rows = budget.most_tokens(device, resolved.study.choose_threads())
    return Room(working - prompts, token_bytes, costs.sampled_logits, most_rows, limit)


def _rows_at_once(resolved: Resolved, device: torch.device, dtype: torch.dtype, working: float) -> dict[int, int]:
    room = _room(resolved, device, dtype, working)
    return {tokens: room.rows_of(tokens) for tokens in (min(USUAL_TRACE, room.max_new_tokens), room.max_new_tokens)}


@dataclass(frozen=True)
class Forecast:
    tokens: float
    """Those that are sampled. It is NaN without a trial, as are the seconds."""
    peak_bytes: float
    by_probe: Mapping[str, float]
    """Seconds, the most first."""
    left_out: tuple[str, ...] = ()
    """What the trial went without, and the study may not."""

    @property
    def seconds(self) -> float:
        return sum(self.by_probe.values()) + START_AND_REPORT_SECONDS if self.by_probe else math.nan

    def __str__(self) -> str:
        memory = f"peak memory at most {self.peak_bytes / 1e9:.2f} GB"
        if not self.by_probe:
            return f"forecast: {memory}; for the time, ask on the GPU that will run it"
        not_counted = f"; not counting {', '.join(self.left_out)}" if self.left_out else ""
        rounded = float(f"{self.tokens:.2g}")
        return f"forecast: about {rounded:,.0f} tokens and {_duration(self.seconds)}; {memory}{not_counted}"

    def details(self) -> Iterator[str]:
        notable = {name: taken for name, taken in self.by_probe.items() if taken >= NOTABLE_SHARE * self.seconds}
        if notable:
            yield f"time by probe: {', '.join(f'{name} {_duration(taken)}' for name, taken in notable.items())}"
        if costly := [name for name in notable if name != "samples"][:2]:
            saved = sum(notable[name] for name in costly) / self.seconds
            yield f"to save {saved:.0%} of it, leave {' and '.join(costly)} out of --probes; they can be added later"


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} h" if seconds > 7200 else f"{seconds / 60:.1f} min"


def forecast(resolved: Resolved) -> Forecast:
    plan = plan_memory(resolved)
    if resolved.device.type == "cpu" and resolved.parameters > TRIAL_PARAMETERS:
        return Forecast(math.nan, plan.peak_bytes, {})
    rows = TRIAL_ROWS["small" if resolved.parameters < SMALL_PARAMETERS else "large"]
    if resolved.device.type != "cpu":
        rows = max(plan.rows_at_once.values())
    problems = resolved.problems[: max(LEAST_PROBLEMS, min(rows // resolved.study.samples, resolved.unit_size))]
    small = replace(resolved, problems=problems, problem_counts=resolved.problem_counts | {"studied": len(problems)})
    threads = resolved.study.choose_threads()
    manifest = study_manifest(small)
    manifest.update(problems_per_unit=len(problems), memory=resolved.study.memory)
    with tempfile.TemporaryDirectory() as scratch, open_pool(Resources(), threads, gpu=False) as pool, silenced():
        trial = _Trial(small)
        Runner(Path(scratch), manifest, trial.jobs, pool).run()
    scale = len(resolved.problems) / len(problems)
    by_probe = {
        name: taken * (1 if resolved.probes[name].is_of_the_weights else scale / (resolved.study.workers or 1))
        for name, taken in trial.seconds.items()
    }
    most_first = dict(sorted(by_probe.items(), key=lambda item: -item[1]))
    return Forecast(scale * trial.tokens, plan.peak_bytes, most_first, tuple(manifest.get("skipped", ())))


class _Trial:
    """A study's jobs, each timed or else counted by its samples."""

    def __init__(self, resolved: Resolved) -> None:
        self.resolved = resolved
        self.seconds = defaultdict[str, float](float)
        self.tokens = 0.0

    def jobs(self, runner: Runner) -> Iterator[Job]:
        study = Comparison(self.resolved, runner)
        for label in study.pair:
            study.checkpoint(label)  # Loading is no part of any job's time.
        yield from (self._timed("samples", job) for job in study.sample_jobs())
        samples = runner.results().table("samples")
        self.tokens = samples["tokens"].sum()
        seconds_a_sample = self.seconds["samples"] / len(samples)
        counted = set[tuple[str, str | None, str]]()
        for probe in study.probes:
            if probe.completions and not self.resolved.is_exact:
                probe = replace(probe, fit=None, unless=lambda run: None)  # Those read a map, which the trial lacks.
            with suppress(MissingTable):  # Further steps would be chosen from results that were only counted.
                for job in study.probe_jobs(probe, labels_probed(probe, list(self.resolved.sources))):
                    new = {(job.work.key, job.checkpoint, case.key) for case in job.cases} - counted
                    counted |= new
                    drawn = (job.completions or 0) * len(new)
                    self.tokens += drawn * samples["tokens"].mean()
                    if drawn and not self.resolved.is_exact:
                        self.seconds[probe.name] += drawn * seconds_a_sample
                    else:
                        yield self._timed(probe.name, job)

    def _timed(self, probe: str, job: Job) -> Job:
        def measure(cases: Sequence[Case]) -> Tables:
            start = time.perf_counter()
            tables = job.measure(cases)
            self.seconds[probe] += time.perf_counter() - start
            return tables

        return replace(job, measure=measure)
