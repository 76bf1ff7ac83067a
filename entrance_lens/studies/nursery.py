"""One organism's planted checkpoints for one seed, trained on the CPU when they are first needed."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from entrance_lens import folders
from entrance_lens.analysis.intervals import UNDEFINED, Estimate, mean, ratio
from entrance_lens.hooks import Role, WeightBlend, branches
from entrance_lens.models.checkpoint import Checkpoint, load_checkpoint, save
from entrance_lens.probes import metrics
from entrance_lens.probes.arms import Arm, sampled_arms, scored_arms
from entrance_lens.probes.attribution import layer_sites
from entrance_lens.probes.cases import Case
from entrance_lens.probes.weights import distance
from entrance_lens.studies.known_answers import Pair
from entrance_lens.tasks.countdown import Countdown, Puzzle
from entrance_lens.tasks.format import load_format
from entrance_lens.tasks.generator import held_out_problems
from entrance_lens.training import faults, plants

RESCALING = 3.0
RAMBLING_SOLUTIONS = 4
"""The think organism is studied on problems with at least so many canonical solutions; most have only one to lose."""


@dataclass(frozen=True)
class Size:
    problems: int
    traces: int
    drift_steps: int
    plant_steps: int
    pairs: tuple[str, ...]


class Nursery:
    def __init__(self, folder: Path, size: Size, seed: int, *, rambles: bool) -> None:
        self.folder, self.size, self.seed, self.rambles = folder, size, seed, rambles
        self.base = load_checkpoint("organism:think-base" if rambles else "organism:base", device="cpu")
        self.task = Countdown(load_format(self.base.model.config.entrance_lens_format))
        self.prefix = "think-" if rambles else ""
        self.samples = 16 if rambles else 64
        """With many samples, first attempts alone would find every solution, and the retries would not matter."""

    @cached_property
    def problems(self) -> list[Puzzle]:
        least = RAMBLING_SOLUTIONS if self.rambles else 1
        given = held_out_problems(self.task, self.size.problems, self.seed)
        rich = (problem for problem in given if len({s.canonical for s in self.task.solutions(problem)}) >= least)
        return list(islice(rich, self.size.problems))

    def problem_file(self) -> Path:
        path = self.folder / f"{self.prefix}problems.jsonl"
        rows = (json.dumps({"numbers": problem.numbers, "target": problem.target}) for problem in self.problems)
        folders.write_text(path, "\n".join(rows) + "\n")
        return path

    def planted(self, name: str, pair: Pair) -> Checkpoint:
        return self._kept(name, lambda: self._plant(pair)) if pair.layer else self._drifted

    def certificate(self, pair: Pair, planted: Checkpoint) -> tuple[Estimate, Estimate]:
        """The gap, and the share that one weight swap restores, with no use of the attribution that is on trial."""
        cases, sampling = [Case(self.task, p, self.base.codec) for p in self.problems], self.task.format.sampling
        arms = [Arm.named("before", self.base), Arm.named("after", planted)]
        if pair.layer:
            arms.append(Arm.named("swapped", planted, [WeightBlend(self.base, layer_sites(pair.layer))]))
        if self.rambles:
            table = sampled_arms(arms, cases, self.samples, sampling, self.seed)["arms"]
        else:
            table = scored_arms(arms, cases, metrics.exact(self.samples), sampling)
        before, after, *swapped = (np.array(table.loc[table["kind"] == arm.kind, pair.unit]) for arm in arms)
        return mean(before - after), ratio(swapped[0] - after, before - after) if swapped else UNDEFINED

    @cached_property
    def _traces(self) -> plants.Traces:
        return plants.draw_traces(self.task, self.base.codec, self.size.traces, self.seed)

    @cached_property
    def _drifted(self) -> Checkpoint:
        name = f"{self.prefix}null"
        return self._kept(name, lambda: plants.drift(self.base, self._traces, self.size.drift_steps, self.seed))

    def _kept(self, name: str, make: Callable[[], Any]) -> Checkpoint:
        if not (path := self.folder / "checkpoints" / name).exists():
            model = make()
            with folders.atomic(path) as partial:
                save(model, self.base.codec.tokenizer, partial)
        return load_checkpoint(path, device="cpu")

    def _plant(self, pair: Pair) -> Any:
        if pair.layer is None or not pair.layer.isdigit():
            return plants.rescale(self._drifted, RESCALING)
        reach = min(distance(self.base, self._drifted, branches([block])) for block in range(self.base.network.blocks))
        by_role = {
            Role.COMPUTED: faults.blur,
            Role.PREAMBLE: faults.fixed_plan(self.base.codec),
            Role.RETRY: faults.favour(self.base.codec, "+"),
        }
        fault, steps = by_role.get(pair.roles[0], faults.habit(self.base.codec)), self.size.plant_steps
        steps *= 2 if Role.PREAMBLE in pair.roles else 1  # Few of a trace's tokens carry this fault.
        return plants.plant(self._drifted, self._traces, int(pair.layer), pair.roles, fault, reach, steps, self.seed)
