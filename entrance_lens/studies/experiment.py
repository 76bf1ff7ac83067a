"""A study that trains its own checkpoints: several recipes, each over several seeds."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from entrance_lens.errors import InputError
from entrance_lens.settings import located, merged
from entrance_lens.studies.study import Study, StudyFile
from entrance_lens.training.recipe import Recipe, recipe_values

_ARM_NAME = re.compile(r"[^\W_][\w +=,-]{0,39}")


class Experiment(StudyFile):
    arms: dict[str, Recipe] = Field(min_length=1, max_length=200)
    """Each is compared with the first one that starts from the same base."""
    seeds: tuple[NonNegativeInt, ...] = Field(default=(0, 1, 2), min_length=1, max_length=100)
    samples: int = Field(default=64, ge=2, le=10_000)
    samples_between: int | None = Field(default=None, ge=2, le=10_000)
    """In a finite format, for the checkpoints on the way, whose coverage is exact anyway. By default, `samples`."""
    mapped: NonNegativeInt = 32
    """On so many problems, a last checkpoint's loss is attributed, or a thicket's members are compared."""
    votes: tuple[PositiveInt, ...] = ()
    _file: str = ""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if odd := [name for name in self.arms if not _ARM_NAME.fullmatch(name) or name.endswith(" ")]:
            raise ValueError(
                f"An arm's name is its folder: up to 40 letters, digits, spaces and + = , - and not {odd[0]!r}"
            )
        if len({name.casefold() for name in self.arms}) < len(self.arms) or len(set(self.seeds)) < len(self.seeds):
            raise ValueError("No arm and no seed may be given twice")
        if max(self.votes, default=0) > self.samples:
            raise ValueError("There cannot be more votes than samples")
        for name, recipe in self.arms.items():
            members = recipe.thicket.members if recipe.thicket else 1
            if self.samples % members or (self.samples_between or 0) % members:
                raise ValueError(f"The samples must be a multiple of the {members} members of '{name}'")
            if not recipe.results:
                raise ValueError(f"The arm '{name}' only makes a base. Give it a stage to study")
        return self

    @property
    def file(self) -> str:
        return self._file

    def study(self, recipe: Recipe, base: str, trained: str) -> Study:
        """The comparison of one of an arm's checkpoints with its base."""
        values = self.model_dump(include={"problems", "limit", "samples", "unit"})
        values |= recipe.model_dump(include={"task", "format", "columns", "max_new_tokens"})
        exclude = None if isinstance(self.problems, int) else recipe.problems
        values["min_solutions"] = 1
        return Study.parse(values | {"base": base, "rl": trained, "exclude": exclude, "probes": "samples"}, "study")


def parse_experiment(values: Mapping[str, Any], path: Path) -> Experiment:
    """An arm is a recipe's name or a table of recipe keys. The table `recipe` changes every arm."""
    values = located(values, path.parent, ("problems",))
    shared, arms = values.pop("recipe", {}), values["arms"]
    if isinstance(arms, list) and all(isinstance(name, str) for name in arms):
        arms = {Path(name).stem: name for name in arms}
    if not (
        isinstance(arms, dict) and isinstance(shared, dict) and all(isinstance(a, str | dict) for a in arms.values())
    ):
        raise InputError(f"{path}: `arms` is a list of recipes, or a table of names and recipes, and `recipe` a table.")
    common, recipes = recipe_values(shared, path.parent), {}
    for name, arm in arms.items():
        own = {"extends": arm} if isinstance(arm, str) else dict(arm)
        parent = recipe_values({"extends": own.pop("extends", None)}, path.parent)
        recipes[name] = Recipe.parse(
            merged(merged(parent, common), recipe_values(own, path.parent)), f"{path}, arm '{name}'"
        )
    experiment = Experiment.parse(values | {"arms": recipes}, path)
    experiment._file = str(path)
    return experiment
