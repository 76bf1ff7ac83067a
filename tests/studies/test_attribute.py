"""The map as a value."""

import pandas as pd
import pytest

import entrance_lens as el
from entrance_lens import hooks
from entrance_lens.probes.layer_map import credit

THINK = ("organism:think-base", "organism:think-rl")
SMALL = {"problems": 4, "samples": 6, "max_new_tokens": 80, "device": "cpu"}


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    out = tmp_path_factory.mktemp("map")
    return el.attribute(*THINK, out=out, **SMALL), el.open_run(out)


def test_a_map_sums_to_its_gap_by_any_key_and_agrees_with_the_summary(kept):
    found, run = kept
    for table in (found.table, found.by("position"), found.by("part", "position")):
        assert table["estimate"].sum() == pytest.approx(found.total.estimate, abs=1e-6)
    assert found.by("block").index.tolist() == list(range(6))
    for key in ("estimate", "low", "high"):
        assert found.by("block")[key].tolist() == pytest.approx(
            [b[key] for b in run.summary["map"]["coverage"]["blocks"]]
        )
    assert "distinct solutions" in found.plot().figure.get_suptitle()


def test_any_function_of_the_text_is_mapped_from_a_finished_run(kept):
    _, run = kept
    task = el.load_task("countdown", "ramble")

    def is_correct(problem, text):
        return text.endswith("</answer>") and task.judge(el.Puzzle(problem.numbers, problem.target), text).correct

    assert run.map(is_correct).table["estimate"].tolist() == pytest.approx(
        run.map("pass_at_1").table["estimate"].tolist()
    )
    assert not run.map(lambda problem, text: 1).table["estimate"].round(9).any()
    assert run.map("canonical").outcome == "coverage@6 of spellings"
    with pytest.raises(el.InputError, match="gave nan"):
        run.map(lambda problem, text: float("nan"))
    with pytest.raises(el.InputError, match="no map of 'reward'"):
        run.map("reward")


def test_heads_and_tokens_divide_the_same_map(kept):
    found, run = kept
    heads, tokens = found.heads(), found.tokens()
    attention = found.by("block", "part").xs("attention", level="part")["estimate"]
    assert heads["estimate"].groupby("block").sum().tolist() == pytest.approx(attention.tolist(), abs=1e-6)
    unpinned = credit.outcome_slopes(run, "distinct")
    by_position = pd.Series(unpinned.cells.sum(axis=(0, 1)), unpinned.positions)
    assert tokens.groupby("position")["part"].sum().to_dict() == pytest.approx(
        by_position[tokens["position"].unique()].to_dict(), abs=1e-4
    )
    written = tokens.query("step >= 0").groupby(["problem", "t", "sample"])["token"].sum()
    assert written.to_dict() == run.table("path_samples").set_index(["problem", "t", "sample"])["completion"].to_dict()
    assert set(found.tokens(found.gap.index[0])["problem"]) == {found.gap.index[0]}


def test_editing_every_cell_gives_the_base_and_one_cell_only_its_site_and_roles(kept):
    found, _ = kept
    task = el.load_task("countdown", "ramble")
    prompts = [hooks.make_prompt(task, el.Puzzle((2, 5, 9), 12), THINK[1])]
    (edited,), (plain,) = (
        hooks.sample(model, prompts, 4, task.format.sampling, edits=edits)
        for model, edits in ((THINK[1], found.edit()), (THINK[0], ()))
    )
    assert [one.ids for one in edited] == [one.ids for one in plain]
    (swap,) = found.edit(blocks=4, parts="mlp", positions="entrance")
    assert (list(swap.sites), tuple(swap.roles)) == ([hooks.Site("mlp", 4)], hooks.ENTRANCE)
    with pytest.raises(el.InputError, match="a block is one of"):
        found.edit(blocks=[9])


def test_a_finite_format_gives_the_same_kind_of_map_exactly():
    found = el.attribute("organism:base", "organism:rl", problems=2, samples=8, device="cpu")
    assert found.by("position").index.tolist() == ["prompt", "entrance", "after"]
    assert found.table["estimate"].sum() == pytest.approx(found.total.estimate, abs=0.02)
    with pytest.raises(el.InputError, match="In a finite format"):
        el.attribute("organism:base", "organism:rl", outcome="length", problems=2)
