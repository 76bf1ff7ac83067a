"""Training several recipes at once, side by side where there are workers."""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path

from entrance_lens.errors import InputError
from entrance_lens.pool import Pool
from entrance_lens.progress import bar, silenced
from entrance_lens.training.recipe import Recipe
from entrance_lens.training.thicket import list_members, thicket_parts
from entrance_lens.training.train import Training, claimed, train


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
