"""One organism's planted checkpoints for one seed, trained on the CPU when they are first needed."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from entrance_lens import folders
from entrance_lens.engine.blend import decompose
from entrance_lens.hooks import ENTRANCE, Role, Tree, WeightBlend, branches, sample, score
from entrance_lens.measuring import metrics
from entrance_lens.measuring.cases import Case
from entrance_lens.measuring.completions import draw_samples
from entrance_lens.measuring.interventions import Arm, distance, sampled_arms, scored_arms
from entrance_lens.models.checkpoint import Checkpoint, load_checkpoint, save
from entrance_lens.probes.layer_map.sweeps import layer_sites
from entrance_lens.stats.estimators import label_entropies
from entrance_lens.stats.intervals import UNDEFINED, Estimate, mean, ratio
from entrance_lens.studies.known_answers import Decoy, Organism, Pair
from entrance_lens.tasks.countdown.puzzles import Countdown, Puzzle
from entrance_lens.tasks.format import load_format
from entrance_lens.training import plants
from entrance_lens.training.demonstrations import IDLE_WORDS
from entrance_lens.training.recipe import Sharpening
from entrance_lens.training.sharpen import sharpen

RESCALING = 3.0
RAMBLING_SOLUTIONS = 4
"""The think organism is studied on problems with at least so many canonical solutions; most have only one to lose."""
DECOY_SOLUTIONS, DECOY_PROBLEMS = 3, 2
"""A share takes more problems to measure than a rank: so many times more, which need then have fewer solutions."""
WORDING_EFFORT = 3
"""Ten nats take so many times the distance and the steps that a cause gets."""


@dataclass(frozen=True)
class Size:
    problems: int
    traces: int
    drift_steps: int
    plant_steps: int
    pairs: tuple[str, ...]


class Nursery:
    def __init__(self, folder: Path, size: Size, seed: int, organism: Organism) -> None:
        self.folder = folder
        self.size = size
        self.seed = seed
        self.organism = organism
        self.rambles = organism != "steps"
        self.base = load_checkpoint("organism:think-base" if self.rambles else "organism:base", device="cpu")
        self.task = Countdown(load_format(self.base.model.config.entrance_lens_format))
        self.samples = 16 if self.rambles else 64
        """With many samples, first attempts alone would find every solution, and the retries would not matter."""
        if organism == "doodler":
            self.base = self._kept("doodler", lambda: plants.teach(self.base, self._traces, size.drift_steps, seed))

    def problems(self, pair: Pair) -> list[Puzzle]:
        count = self.size.problems
        least = RAMBLING_SOLUTIONS if self.rambles else 1
        if pair.decoy:
            count = count * DECOY_PROBLEMS
            least = DECOY_SOLUTIONS
        given = self.task.held_out(count, self.seed)
        rich = (problem for problem in given if len({s.canonical for s in self.task.solutions(problem)}) >= least)
        return list(islice((problem for problem in rich if self._stays_solvable(problem, pair)), count))

    def _stays_solvable(self, problem: Puzzle, pair: Pair) -> bool:
        """Where no solution fits a planted habit, the plant would be damage and no narrowing."""
        if self.rambles or pair.is_damage or not (pair.layer or "").isdigit():
            return True
        if Role.SECOND_OPENING in pair.roles:
            return any("+" in solution.text.split(";")[1] for solution in self.task.solutions(problem))
        return any(solution.family == f"{max(problem.numbers)}+" for solution in self.task.solutions(problem))

    def problem_file(self, name: str, pair: Pair) -> Path:
        path = self.folder / f"{name}-problems.jsonl"
        rows = (json.dumps({"numbers": problem.numbers, "target": problem.target}) for problem in self.problems(pair))
        folders.write_text(path, "\n".join(rows) + "\n")
        return path

    def planted(self, name: str, pair: Pair) -> Checkpoint:
        if pair.everywhere == "sharpened":
            settings = Sharpening(base=self.base.name, like="organism:rl", unit="family", seed=self.seed)
            sharpen(settings, path := self.folder / "checkpoints" / name)
            return load_checkpoint(path, device="cpu")
        if pair.everywhere == "reordered":
            steps = self.size.drift_steps
            return self._kept(name, lambda: plants.drift(self.base, self._traces, steps, self.seed, plants.runner_up))
        return self._kept(name, lambda: self._plant(pair)) if pair.layer else self._drifted

    def certificate(self, pair: Pair, planted: Checkpoint) -> tuple[Estimate, Estimate]:
        """The gap, and the share that one weight swap restores, with no use of the attribution that is on trial."""
        cases = self._cases(pair)
        sampling = self.task.format.sampling
        arms = [Arm.named("before", self.base), Arm.named("after", planted)]
        if pair.layer:
            arms.append(Arm.named("swapped", planted, [WeightBlend(self.base, layer_sites(pair.layer))]))
        if self.rambles:
            table = sampled_arms(arms, cases, self.samples, sampling, self.seed)["arms"]
        else:
            table = scored_arms(arms, cases, metrics.exact(self.samples), sampling)
        before, after, *swapped = (np.array(table.loc[table["kind"] == arm.kind, pair.unit]) for arm in arms)
        return mean(before - after), ratio(swapped[0] - after, before - after) if swapped else UNDEFINED

    @torch.no_grad()
    def decoy_nats(self, pair: Pair) -> Estimate:
        """What the decoy alone takes from the log-probability of a sample, or from the sampled entrance entropy."""
        if not pair.decoy:
            return UNDEFINED
        cases = self._cases(pair)
        sampling = self.task.format.sampling
        models = (self._drifted, self._with_decoy(pair.decoy))
        if pair.decoy.changes == "entrance":
            tables = (draw_samples(model, cases, self.samples, sampling, self.seed)["samples"] for model in models)
            without, narrowed = (label_entropies(table, ["problem"], "entrance")["corrected"] for table in tables)
            return mean(without - narrowed)
        drawn = sample(self._drifted, [case.prompt for case in cases], self.samples, sampling, seed=self.seed)
        trees = [Tree(case.prompt, [one.ids for one in group]) for case, group in zip(cases, drawn, strict=True)]
        scores = zip(*(score(model, trees, sampling) for model in models), strict=True)
        return mean([float((plain.logprobs - reworded.logprobs).mean()) for plain, reworded in scores])

    def direction(self, pair: Pair, planted: Checkpoint) -> np.ndarray:
        """That in which a plant of rank one writes to the stream."""
        assert pair.layer
        before, after = (
            plants.output_projection(model.network, int(pair.layer)).weight for model in (self._drifted, planted)
        )
        return decompose(after - before).left[:, 0].numpy()

    def _cases(self, pair: Pair) -> list[Case]:
        return [Case(self.task, problem, self.base.codec) for problem in self.problems(pair)]

    @cached_property
    def _traces(self) -> plants.Traces:
        doodles = self.organism == "doodler"
        return plants.draw_traces(self.task, self.base.codec, self.size.traces, self.seed, doodles=doodles)

    @cached_property
    def _drifted(self) -> Checkpoint:
        name = f"{self.organism}-null" if self.rambles else "null"
        return self._kept(name, lambda: plants.drift(self.base, self._traces, self.size.drift_steps, self.seed))

    @cached_property
    def _reach(self) -> float:
        """The least that any block has drifted."""
        return min(distance(self.base, self._drifted, branches([block])) for block in range(self.base.network.blocks))

    def _kept(self, name: str, make: Callable[[], Any]) -> Checkpoint:
        """The checkpoint of this name, which is made and saved unless an earlier call has done so."""
        if not (path := self.folder / "checkpoints" / name).exists():
            model = make()
            with folders.atomic(path) as unfinished:
                save(model, self.base.codec.tokenizer, unfinished)
        return load_checkpoint(path, device="cpu")

    def _with_decoy(self, decoy: Decoy) -> Checkpoint:
        codec = self.base.codec
        effort = 1
        roles: Sequence[Role] = ENTRANCE
        fault = plants.habit(codec)
        if decoy.changes == "wording":
            roles = [Role.PREAMBLE]
            fault = plants.favour(codec, *(slot[0] for slot in IDLE_WORDS))
            effort = WORDING_EFFORT
        reach = effort * self._reach
        steps = effort * self.size.plant_steps
        make = partial(plants.plant, self._drifted, self._traces, decoy.block, roles, fault, reach, steps, self.seed)
        return self._kept(f"{decoy.changes}-alone", make)

    def _plant(self, pair: Pair) -> Any:
        if pair.layer is None or not pair.layer.isdigit():
            return plants.rescale(self._drifted, RESCALING)
        by_role = {
            Role.COMPUTED: plants.blur,
            Role.PREAMBLE: plants.fixed_plan(self.base.codec),
            Role.FIRST_OPERATOR: plants.favour(self.base.codec, "+"),
            Role.RETRY: plants.favour(self.base.codec, "+"),
        }
        habit = plants.habit(self.base.codec)
        fault = habit if pair.decoy else by_role.get(pair.roles[0], plants.where_likely(habit))
        rank_one = pair.describes == "direction"
        steps = self.size.plant_steps * (2 if rank_one else 1)
        steps *= 2 if Role.PREAMBLE in pair.roles else 1  # Few of a trace's tokens carry this fault.
        start = self._with_decoy(pair.decoy) if pair.decoy else self._drifted
        block = int(pair.layer)
        return plants.plant(start, self._traces, block, pair.roles, fault, self._reach, steps, self.seed, rank_one)
