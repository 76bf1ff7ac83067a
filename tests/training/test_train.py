import pandas as pd
import pytest
import torch

from entrance_lens import Countdown, InputError, load_checkpoint, load_format
from entrance_lens.hooks import score
from entrance_lens.measuring.cases import Case
from entrance_lens.stats.intervals import mean
from entrance_lens.tasks.countdown.puzzles import held_out
from entrance_lens.training.recipe import load_recipe
from entrance_lens.training.scratch import orthogonalise

RECIPE = """
format = "{format}"
model = {{ blocks = 2, width = 32, mlp_width = 64, heads = 2 }}
sft = {{ steps = 120, batch = 16, learning_rate = 1e-2, decay_share = 0.5 }}
grpo = {{ steps = 4, save_at = [2], prompts = 4, rollouts = 8, learning_rate = 1e-3 }}
"""


def test_a_recipe_trains_saves_and_goes_on_after_its_last_finished_stage(tmp_path, monkeypatch):
    pytest.importorskip("trl")
    from entrance_lens.training import stages
    from entrance_lens.training.train import train

    format = tmp_path / "pairs.toml"
    format.write_text('extends = "steps"\n[problems]\nsizes = [2]\nnumbers = [1, 5]\ntargets = [1, 9]')
    (tmp_path / "recipe.toml").write_text(RECIPE.format(format=format))
    recipe, out = load_recipe(str(tmp_path / "recipe.toml")), tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setitem(stages.TRAINERS, "rl", None)
        train(recipe, out)
    monkeypatch.setitem(stages.TRAINERS, "sft", None)
    train(recipe, out)

    log = pd.read_csv(out / "metrics.csv").set_index("stage")
    loss = log.loc["sft", "loss"]
    assert loss.iloc[-1] < 0.3 * loss.iloc[0]
    assert 0 < log.loc["rl", "reward"].mean() < 1
    base, middle, rl = (load_checkpoint(out / name).model.lm_head.weight for name in ("base", "rl-2", "rl"))
    assert not torch.equal(base, middle) and not torch.equal(middle, rl)
    assert "| `rl-2` | 2 |" in (out / "README.md").read_text()
    with pytest.raises(InputError, match="seed is 0 there and 1 here"):
        train(load_recipe(str(tmp_path / "recipe.toml"), seed=1), out)


def test_the_organisms_base_solves_three_in_ten_and_rl_more():
    task = Countdown(load_format("steps"))
    base, rl = load_checkpoint("organism:base"), load_checkpoint("organism:rl")
    trees = [Case(task, problem, rl.codec).solution_tree for problem in held_out(task, 150, seed=7)]
    before, after = (
        torch.stack([scored.logprobs.exp().sum() for scored in score(model, trees, task.format.sampling)])
        for model in (base, rl)
    )
    assert mean(before).low > 0.3
    assert mean(after - before).low > 0


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalising_keeps_the_singular_vectors_and_levels_the_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalise(matrix) @ right.T
    torch.testing.assert_close(core, torch.diag(core.diag()), atol=1e-4, rtol=0)
    assert ((core.diag() > 0.65) & (core.diag() < 1.25)).all()
