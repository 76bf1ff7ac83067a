"""Training several recipes at once. A thicket is several trainings: its members on their shards, and its control."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from entrance_lens import folders
from entrance_lens.errors import InputError
from entrance_lens.models import layouts
from entrance_lens.models.source import Listing
from entrance_lens.pool import Pool
from entrance_lens.progress import bar, silenced
from entrance_lens.tasks.files.columns import column_name, lookup
from entrance_lens.training.recipe import Recipe
from entrance_lens.training.setting import recipe_task, training_problems
from entrance_lens.training.train import METRICS, Training, claimed, train

SEED_STRIDE = 1009


def shards(rows: Sequence[Mapping[str, Any]], count: int, by: str, seed: int) -> list[np.ndarray]:
    """Indices, in parts of equal size. Sorting by a field keeps its groups together, as far as equal sizes allow."""
    order = np.random.default_rng(seed).permutation(len(rows))
    if by.strip().lower() != "random":
        values = pd.Series([lookup(row, column_name(by)) for row in rows], dtype=object)
        if values.isna().any():
            known = ", ".join(map(str, rows[int(values.isna().argmax())]))
            raise InputError(f"A problem has no '{by}' to group it by. Its fields are: {known}.")
        numbers = pd.to_numeric(values.map(str), errors="coerce")
        keys = numbers if numbers.notna().all() else values.map(lambda value: str(value).strip().casefold())
        order = order[np.argsort(keys.to_numpy()[order], kind="stable")]
    return [np.sort(part) for part in np.array_split(order, count)]


def thicket_parts(recipe: Recipe, out: Path) -> list[Training]:
    thicket = recipe.thicket
    stage = recipe.rl
    assert thicket and stage
    steps = stage.steps // thicket.members
    rows = training_problems(recipe, recipe_task(recipe))
    problems = list(rows)
    parts = shards(list(rows.values()), thicket.members, thicket.shards, recipe.seed)
    if len(parts[-1]) < stage.prompts:
        raise InputError(f"A shard has {len(parts[-1])} problems, and a batch takes {stage.prompts}. Add problems.")
    listed = {str(number): [problems[index].key for index in part] for number, part in enumerate(parts)}
    folders.write_text(out / "shards.json", json.dumps(listed, indent=1) + "\n")

    def single(seed: int, **changes: Any) -> Recipe:
        return recipe.model_copy(update={"thicket": None, "seed": seed % 2**31, "rl": stage.model_copy(update=changes)})

    saves = tuple(step // thicket.members for step in stage.save_at)
    members = [
        Training(
            single(recipe.seed + SEED_STRIDE * number, steps=steps, save_at=saves),
            out / "members" / str(number),
            [problems[index] for index in part],
        )
        for number, part in enumerate(parts)
    ]
    matched = tuple(sorted({*stage.save_at, steps} - {stage.steps}))
    control = Training(single(recipe.seed, save_at=matched), out / "full", problems)
    return [control, *members] if thicket.controls else members


def list_members(recipe: Recipe, out: Path) -> None:
    """A thicket for each kept step, the members' metrics, and the rollouts that each arm really drew."""
    thicket = recipe.thicket
    stage = recipe.rl
    assert thicket and stage
    numbers = range(thicket.members)
    logs = pd.concat({n: pd.read_csv(out / "members" / str(n) / METRICS) for n in numbers}, names=["member"])
    folders.write_text(out / METRICS, logs.droplevel(1).to_csv())
    budgets = [("thicket", "rl", logs.groupby("member")["completions"].max().sum())]
    if thicket.controls:
        drawn = pd.read_csv(out / "full" / METRICS).set_index("step")["completions"]
        steps = len(logs.loc[0])
        matched = f"full/rl-{steps}" if thicket.members > 1 else "full/rl"
        budgets += [("full budget", "full/rl", drawn.max()), ("step-matched", matched, drawn[steps])]
    table = pd.DataFrame(budgets, columns=["arm", "checkpoint", "rollouts"])
    folders.write_text(out / "budgets.csv", table.to_csv(index=False))
    for step, name in recipe.kept["rl"].items():
        of_member = "rl" if name == "rl" else f"rl-{step // thicket.members}"
        listing = Listing(members=tuple(f"../members/{number}/{of_member}" for number in numbers))
        folders.write_text(out / name / layouts.THICKET, listing.model_dump_json(indent=2) + "\n")


def train_all(recipes: Mapping[Path, Recipe], pool: Pool) -> None:
    """Each recipe into its folder. Members and recipes train side by side if the pool has workers."""
    with ExitStack() as claims:
        trainings = []
        for out, recipe in recipes.items():
            if recipe.thicket:
                claims.enter_context(claimed(recipe, out))
                with silenced() if len(recipes) > 1 else nullcontext():
                    trainings += thicket_parts(recipe, out)
            else:
                trainings.append(Training(recipe, out))
        if len(trainings) == 1:
            list(pool.map(_train, trainings))
        else:
            pending = [training for training in trainings if not training.finished]
            for training in trainings:
                if training.finished:
                    _train(training)  # It refuses a folder that holds another recipe.
            with bar("training", len(trainings), len(trainings) - len(pending)) as advance, silenced():
                for _ in pool.map(_train, pending):
                    advance(1)
        for out, recipe in recipes.items():
            if recipe.thicket:
                list_members(recipe, out)


def _train(training: Training) -> None:
    try:
        train(training.recipe, training.out, training.problems)
    except InputError as error:
        named = str(training.out) in str(error)
        raise InputError(str(error) if named else f"{error} (Training {training.out}.)") from None
