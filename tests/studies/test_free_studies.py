"""Whole studies of free reasoning and of math, and the paper's study files on tiny stand-ins."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
import tiny

from entrance_lens import Countdown, InputError, compare, load_format, run_study
from entrance_lens.analysis import arms, coverage
from entrance_lens.models.layouts import huggingface_hub
from entrance_lens.probes.built_in import CLAIMS
from entrance_lens.probes.entrance import entrance_results
from entrance_lens.studies import api
from entrance_lens.studies.repair import repair
from entrance_lens.studies.study import Study
from entrance_lens.tasks.countdown.puzzles import held_out

pytestmark = pytest.mark.usefixtures("few_strengths")
PAPER = Path(__file__).parents[2] / "studies" / "paper"
THINK = ("organism:think-base", "organism:think-rl")
CHAT = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"


def test_the_think_organism_gets_every_contrast_and_the_blend_that_the_map_proposes(tmp_path, tables_of_figures):
    settings = {
        "problems": 2,
        "samples": 8,
        "traces": 3,
        "max_new_tokens": 64,
        "attribute": "coverage",
        "unit": "family",
    }
    run = compare(*THINK, out=tmp_path, probes="default,map", device="cpu", **settings)
    assert all(CLAIMS[name].contrasts(run) for name in CLAIMS)
    assert all(claim["contrasts"] for claim in run.summary["claims"].values())
    at_alpha = {(window, 0.5) for window in ("early", "middle", "late", "paper", "all")}
    blends = arms.measured(run, "family")
    ((proposed, _),) = set(arms.complete(run, blends)["blend"]) - at_alpha
    assert proposed.startswith("block") and len(set(blends["blend"])) == 6
    assert list(arms.complete(run, blends)["prompt"]) == [arms.best_prompt(run)]
    assert arms.measured(run, "family")["rl", "", 0.0].tolist() == coverage.sampled(run, "family")["rl"].tolist()

    assert run.summary["attribution"] is None
    assert run.map().by("position").loc["retry", "estimate"] != 0
    lost = run.summary["coverage_loss"]["estimate"]
    assert run.summary["map"]["coverage"]["total"] == pytest.approx(lost)
    assert sum(part["estimate"] for part in run.summary["loss_split"].values()) == pytest.approx(lost)
    page = run.report.read_text()
    assert [
        name for name in ("map_coverage", "preambles", "endings", "blend_grid", "prompts") if f'id="{name}"' not in page
    ] == []


def test_a_repair_in_free_text_goes_as_far_as_the_margin_allows(tmp_path):
    settings = {"problems": 30, "samples": 16, "format": "steps-free", "unit": "family", "margin": 1.0, "device": "cpu"}
    result = repair(Study(base="organism:base", rl=("organism:rl",), out=str(tmp_path / "o"), **settings))
    assert result.confirmed and result.alphas["block 5"] == 1
    assert result.rows["repair"].coverage.n == 20


def test_a_repair_on_math_is_for_pass_at_k(tmp_path):
    """As math, the organism is asked for one step, and is right if that comes to the two largest numbers' sum."""
    task = Countdown(load_format("steps"))
    rows = [{"question": task.prompt(one), "answer": sum(one.numbers[2:])} for one in held_out(task, 30, 0)]
    (format := tmp_path / "step.toml").write_text('extends = "plain"\nstop = " ;"')
    (problems := tmp_path / "p.jsonl").write_text(
        "\n".join(json.dumps(row | {"prompt": row["question"]}) for row in rows)
    )
    settings = {"problems": problems, "samples": 4, "max_new_tokens": 24, "groups": "0-5", "out": tmp_path / "out"}
    settings |= {"base": "organism:base", "rl": "organism:rl", "format": format, "device": "cpu"}
    result = repair(Study.parse(settings | {"task": "math"}, "test"))
    assert "pass@4 gained" in result.verdict.contrasts and "coverage" not in result.card
    assert 0 < result.rows["RL"].pass_at_1.estimate < result.rows["RL"].coverage.estimate
    with pytest.raises(InputError, match="no verifier"):
        repair(Study.parse(settings | {"task": "text", "out": tmp_path / "other"}, "test"))


def test_math_is_judged_on_pass_at_k_and_has_no_coverage(tmp_path, tables_of_figures):
    """The think organism's problems as math: the answer is the target, and each row brings its own prompt."""
    hands = [("1, 3, 12", 10), ("2, 5, 9", 12)]
    rows = [{"question": f"{n} to {t}", "answer": t, "prompt": f"Make {t} from {n}. <think>"} for n, t in hands]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"task": "math", "problems": tmp_path / "p.jsonl", "samples": 12, "max_new_tokens": 20}
    run = compare(*THINK, out=tmp_path / "out", temperature=1.0, device="cpu", **settings)
    claims = run.summary["claims"]
    judged = [name for name, claim in claims.items() if claim["verdict"] != "not_applicable"]
    assert judged == ["beyond_sharpening", "late_layers"]
    assert {"pass@12 restored by the late third", "pass@1 change plus the margin"} <= set(
        claims["late_layers"]["contrasts"]
    )
    entropies = [entry["measures"]["first_calculation_entropy"]["estimate"] for entry in run.summary["checkpoints"]]
    assert entropies[0] != entropies[1] > 0
    assert run.summary["attribution"] is None
    by_entropy = compare(*THINK, out=tmp_path / "out", temperature=1.0, device="cpu", attribute="entropy", **settings)
    found = by_entropy.summary["attribution"]
    assert sum(found["blocks"]) + found["other"] == pytest.approx(found["total"], rel=0.03)
    assert entrance_results.preamble_split(run)["entrance"].mean() == pytest.approx(found["total"], abs=1e-4)
    assert "coverage" not in " ".join(run.summary["findings"])
    with pytest.raises(InputError, match="needs a task that lists its solutions"):
        compare(*THINK, out=tmp_path / "other", probes="staircase", **settings)


@pytest.fixture
def stand_ins(monkeypatch, tmp_path):
    """The hub gives tiny random models for any name, and small data sets in each benchmark's layout."""
    asked = []

    def snapshot(name, revision, allow_patterns):
        asked.extend(allow_patterns)
        folder = tmp_path / "hub" / name / Path(allow_patterns[0]).parent
        if not folder.exists():
            tokenizer = tiny.byte_tokenizer()
            tokenizer.chat_template = CHAT
            tiny.save(tiny.random_model("olmo3" if "Olmo" in name else "llama", len(asked)), folder, tokenizer)
        return tmp_path / "hub" / name

    layouts = {
        "openai/gsm8k": ("test", {"question": ["A?", "B?"], "answer": ["#### 1", "#### 2"]}),
        "HuggingFaceH4/MATH-500": ("test", {"problem": ["A?", "B?"], "answer": ["1", "x"], "solution": ["", ""]}),
        "math-ai/minervamath": ("test", {"question": ["A?", "B?"], "answer": ["1", "2e3"]}),
        "Hothan/OlympiadBench": ("train", {"question": ["A?", "B?"], "final_answer": [["1"], ["$2$"]]}),
        "math-ai/amc23": ("test", {"question": ["A?", "B?"], "answer": [27.0, 3.0]}),
        "HuggingFaceH4/aime_2024": ("train", {"problem": ["A?", "B?"], "answer": ["204", "025"]}),
    }

    def load_dataset(name, config):
        if "Countdown" in name:
            firsts = [row % 50_020 + 1 for row in range(50_040)]
            return {
                "train": datasets.Dataset.from_dict(
                    {"nums": [[n, 1, 2] for n in firsts], "target": [n + 3 for n in firsts]}
                )
            }
        split, columns = layouts[name]
        return {split: datasets.Dataset.from_dict(columns)}

    execute, small = api.execute, {"limit": 2, "samples": 2, "max_new_tokens": 4, "device": "cpu"}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(api, "execute", lambda study, **how: execute(study.model_copy(update=small), **how))
    tiny.draw_only(monkeypatch)
    return asked


@pytest.mark.parametrize("path", sorted(set(PAPER.glob("*.toml")) - {PAPER / "grpo.toml"}), ids=lambda path: path.stem)
def test_each_math_study_file_runs_on_stand_ins(stand_ins, tmp_path, path):
    run = run_study(path, out=tmp_path / "out")
    assert run.manifest["study"]["sampling"]["temperature"] == 0.6
    assert len(run.manifest["checkpoints"]) == (3 if path.stem == "stages" else 2)
    assert ("late", 0.5) in arms.measured(run, "entropy")["blend"]
    plain = path.stem in ("scale-0.5b", "scale-1.5b")
    assert run.table("problems")["prompt"][0].startswith("Question:\nA?" if plain else "[system]You")


def test_the_grpo_study_needs_its_prompt_and_leaves_out_what_was_trained_on(stand_ins, tmp_path):
    with pytest.raises(InputError, match=r"needs \{numbers\} and \{target\}"):
        run_study(PAPER / "grpo.toml", out=tmp_path / "out")
    prompt = (folder := shutil.copytree(PAPER, tmp_path / "paper")) / "formats" / "mini-r1.toml"
    text = prompt.read_text()
    for content in ("Be brief.", "[{numbers}] to {target}", "<think>"):
        text = text.replace('content = ""', f'content = "{content}"', 1)
    prompt.write_text(text)
    run = run_study(folder / "grpo.toml", out=tmp_path / "out")

    trained = datasets.load_dataset("Countdown", None)["train"].shuffle(seed=42).select(range(50_000))
    problems = run.table("problems")
    assert len(problems) == 2
    assert not set(problems["target"]) & set(trained["target"][:])
    assert (
        problems["prompt"][0]
        == f"[system]Be brief.[user][{problems['target'][0] - 3}, 1, 2] to {problems['target'][0]}[assistant]<think>"
    )
    assert all(name.startswith(("checkpoint-25/", "checkpoint-450/")) for name in stand_ins)
    assert not [name for name in stand_ins if name.endswith(("/*", ".pt", ".pth"))]
