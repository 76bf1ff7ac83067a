"""Watching the entrance during training, through a `transformers` trainer's own logger."""

from pathlib import Path
from typing import Any

import pandas as pd
from transformers import TrainerCallback

from entrance_lens.analysis import attempts, coverage
from entrance_lens.measuring.cases import Tables, solution_table
from entrance_lens.measuring.completions import draw_samples
from entrance_lens.measuring.free_cases import free_cases
from entrance_lens.models.checkpoint import Checkpoint, find, load
from entrance_lens.probes.entrance import entrance_results
from entrance_lens.probes.entrance.entrance_measure import access_and_execution, free_access
from entrance_lens.runs.manifest import RL
from entrance_lens.runs.store import Run
from entrance_lens.stats.intervals import mean
from entrance_lens.studies.resolve import resolve
from entrance_lens.studies.study import Study

PREFIX = "eval_entrance/"


class EntranceCallback(TrainerCallback):
    """Logs entrance entropy, feasible access and predicted coverage at each evaluation, with their intervals.

    The model, its gradients and the random state of training are left as they are. Every process must hold the whole
    model.

    Args:
        trainer: A `transformers` or TRL trainer.
        settings: The keys of a study file, such as `format`, `problems` and `samples`.
    """

    def __init__(self, trainer: Any, **settings: Any) -> None:
        self.trainer = trainer
        defaults = {"base": "<model>", "rl": "<model>", "problems": 32, "min_solutions": 1}
        study = Study.parse(defaults | settings, "EntranceCallback")
        resolved = resolve(study, {"<model>": self._model}, trainer.processing_class)
        self.study = resolved.study
        self.sampling = resolved.sampling
        self.unit = resolved.unit
        self.devices = resolved.devices
        self.dtype = resolved.dtype
        self.cases = resolved.cases()

    @property
    def _model(self) -> Any:
        return self.trainer.accelerator.unwrap_model(self.trainer.model)

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        checkpoint = load(find(self._model, self.trainer.processing_class), self.devices, self.dtype)
        logs: dict[str, float] = {f"{PREFIX}problems": len(self.cases)}
        for name, values in self._measures(checkpoint).items():
            found = mean(values)
            logs |= {
                PREFIX + name: found.estimate,
                f"{PREFIX}{name}_low": found.low,
                f"{PREFIX}{name}_high": found.high,
            }
        self.trainer.log(logs)

    def _access(self, model: Checkpoint) -> Tables:
        """The tables of the probe `access`, with the samples that they need."""
        if self.cases[0].task.format.finite:
            return access_and_execution(model, self.cases, self.sampling)
        traces = self.study.traces
        seed = self.study.seed
        count = max(2 * traces, self.study.samples if self.cases[0].solutions else 0)
        samples = draw_samples(model, self.cases, count, self.sampling, seed)["samples"].assign(checkpoint=RL)
        cases = free_cases(self.cases, samples[samples["sample"] < 2 * traces], [RL], traces)
        return {"samples": samples, **free_access(model, RL, cases, self.sampling, seed)}

    def _measures(self, checkpoint: Checkpoint) -> dict[str, pd.Series]:
        measured = self._access(checkpoint)
        tables = {name: table.assign(checkpoint=RL) for name, table in measured.items()}
        settings = {"study": {"unit": self.unit, "samples": self.study.samples}, "tables": []}
        run = Run(Path(), settings, tables | {"solutions": solution_table(self.cases)})
        measures = {"entropy": attempts.exact_entropy(run)[RL]}
        if not coverage.enumerated(run):
            return measures
        estimator = coverage.predicted if "unit_probabilities" in tables else coverage.sampled
        covered = estimator(run, self.unit)[RL]
        return measures | {"access": entrance_results.entrance_mass(run)["feasible"], "predicted_coverage": covered}
