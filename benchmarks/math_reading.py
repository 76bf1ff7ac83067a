"""The math grader and the entrance finder on public data.

    python benchmarks/math_reading.py simpleRL-reason/examples/simplelr_math_eval/data

The folder is in a clone of hkust-nlp/simpleRL-reason. Exits 1 if a gold of MATH-500 or Minerva rejects its own value or
accepts ten times it, or if under nine in ten entrances agree with the model-labelled ones.
"""

import argparse
import json
import sys
from pathlib import Path

import pandas as pd
import sympy
from math_verify import parse
from scipy.stats import binomtest

from entrance_lens import load_format
from entrance_lens.tasks.files.problem_files import read_problems
from entrance_lens.tasks.math.answer_spans import gold_answer
from entrance_lens.tasks.math.math_task import Math
from entrance_lens.tasks.math.notation import readings
from entrance_lens.tasks.text.text_task import TextProblem

MATH = Math(load_format("plain"))
REJECTED = ("wrong_value", "no_answer")


def faulty_golds(path: Path) -> int:
    """A gold's own value is given in a box and in a sentence, where equal text cannot settle it."""
    faults, numbers = [], 0
    problems = list(read_problems(path, MATH))
    for problem in problems:
        gold = gold_answer(problem.answer)
        if not all(MATH.judge(problem, text).correct for text in (rf"\boxed{{{gold}}}", f"It is ${gold}$.")):
            faults.append(f"{gold} rejects itself")
        value = parse(rf"\boxed{{{readings(gold)[0]}}}")[0]
        if getattr(value, "is_number", False) and value != 0:
            numbers += 1
            if MATH.judge(problem, rf"\boxed{{{sympy.latex((10 * value).doit())}}}").reason not in REJECTED:
                faults.append(f"{gold} does not reject ten times itself")
    print(f"{path.parent.name}: {len(problems)} golds, of which {numbers} are numbers other than zero")
    print(*faults or ["no faults"], sep="\n")
    return len(faults)


def entrance_agreement(path: Path) -> float:
    rows = {row["idx"]: row for row in map(json.loads, path.read_text(encoding="utf-8").splitlines())}
    labels = pd.read_csv(Path(__file__).with_name("math_entrance_labels.csv"), comment="#", keep_default_na=False)
    agreed = 0
    for index, sample, label in labels.itertuples(index=False):
        openings = MATH.openings(TextProblem(rows[index]["question"]), rows[index]["code"][sample])
        agreed += (found := openings[0].label if openings else "") == label
        if found != label:
            print(f"problem {index}, sample {sample}: labelled {label!r}, found {found!r}")
    low, high = binomtest(agreed, len(labels)).proportion_ci()
    print(f"entrances: {agreed} of {len(labels)} agree, exact interval {low:.1%} to {high:.1%}")
    return agreed / len(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    faults = sum(faulty_golds(folder / name / "test.jsonl") for name in ("math500", "minerva_math"))
    agreement = entrance_agreement(folder / "eval_rm_maj_example" / "math_cot_100.jsonl")
    sys.exit(bool(faults) or agreement < 0.9)


if __name__ == "__main__":
    main()
