"""The verifier, the labels and the enumeration, as each format sees them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from entrance_lens import Countdown, InputError, Puzzle, load_format
from entrance_lens.studies.problems import choose_problems
from entrance_lens.studies.study import Study
from entrance_lens.tasks.countdown.puzzles import held_out, training_candidates

THINK, STEPS, DIRECT = (Countdown(load_format(name)) for name in ("think", "steps", "direct"))


@pytest.mark.parametrize(
    ("answer", "target"),
    [
        *(
            (answer, 9)
            for answer in (
                "2+3+4 = 9",
                "9 = 2+3+4",
                "2+3+4 = 5+4 = 9",
                "(2 + 3 + 4)",
                r"\boxed{2+3+4}",
                r"So the answer is $\boxed{2+3+4}$.",
                "**2 + 3 + 4**",
                "$2+3+4$",
                "<answer>\n2+3+4\n</answer>",
                "2+3+4\n",
                "2+3+4<|endoftext|>",
                "- 2 * 3 = 6, no\nAnswer: 2+3+4",
                "**Answer:** 2+3+4.",
                "<think>Answer: 1+1 is an example</think> <answer> 2+3+4 </answer>",
            )
        ),
        *((f"2 {times} 3 + 4", 10) for times in ("×", "x", r"\times", r"\cdot")),
        *((f"4 {over} 2 + 3", 5) for over in ("÷", r"\div")),
        *((f"4 {minus} 2 + 3", 5) for minus in "−–"),
        (r"\frac{4}{2} + 3", 5),
        (r"\boxed{\frac{4}{3 - 2}}", 4),
        ("3 / (2 / 4)", 6),
        ("(2 - 3) * 4", -4),
    ],
)
def test_correct_answers(answer, target):
    assert THINK.judge(Puzzle((2, 3, 4), target), answer).reason is None


@pytest.mark.parametrize(
    ("answer", "numbers", "target", "reason"),
    [
        ("2**3+4", (2, 3, 4), 12, "illegal_operator"),
        ("7//2+1", (7, 2, 1), 4, "illegal_operator"),
        ("-2+3+4", (2, 3, 4), 5, "unary_sign"),
        ("5+4", (2, 3, 4), 9, "wrong_numbers"),
        ("3+3+3", (2, 3, 4), 9, "wrong_numbers"),
        ("9", (2, 3, 4), 9, "wrong_numbers"),
        ("2*3+4 = 9", (2, 3, 4), 9, "wrong_value"),
        ("4/(2-2)", (2, 2, 4), 9, "division_by_zero"),
        ("(2+3+4", (2, 3, 4), 9, "syntax"),
        ("2.0+3+4", (2, 3, 4), 9, "syntax"),
        ("Answer: 2+3+4\nAnswer: None", (2, 3, 4), 9, "abstained"),
        ("<answer>NO_SOLUTION</answer>", (2, 3, 4), 9, "abstained"),
        ("", (2, 3, 4), 9, "no_answer"),
        ("Let me think about 2+3+4", (2, 3, 4), 9, "no_answer"),
        ("(" * 10_000 + "2+3+4" + ")" * 10_000, (2, 3, 4), 9, "too_large"),
        ("(" * 100 + "2+3+4" + ")" * 100, (2, 3, 4), 9, "too_large"),
        ("1" * 10_000 + "+2", (2, 3, 4), 9, "too_large"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_every_rejection_names_its_reason(answer, numbers, target, reason):
    assert THINK.judge(Puzzle(numbers, target), answer).reason == reason


def test_model_text_is_never_run(tmp_path):
    marker = tmp_path / "ran"
    judgement = THINK.judge(Puzzle((2, 3, 4), 9), f"<answer>open({str(marker)!r}, 'w') and 2+3+4</answer>")
    assert not judgement.correct
    assert not marker.exists()


@given(
    st.lists(st.sampled_from([*"0234+-*/()= ;\n.{}٣²", "<answer>", r"\frac", r"\boxed", " Let me try:"]), max_size=25)
)
def test_any_text_gets_a_reason_and_a_role(pieces):
    problem, text = Puzzle((2, 3, 4), 9), "".join(pieces)
    for task in (THINK, STEPS, DIRECT):
        judgement = task.judge(problem, text)
        assert judgement.correct == (judgement.reason is None)
        assert task.reading(problem).after(text).role != "prompt"


@pytest.mark.parametrize(
    ("trace", "reason"),
    [
        ("1 + 2 = 3 ; 3 + 3 = 6 ; 6 + 4 = 10", None),
        ("1 + 2 = 4 ; 4 + 3 = 7 ; 7 + 4 = 10", "wrong_arithmetic"),
        ("1 + 2 = 3 ; 3 + 2 = 5 ; 5 + 5 = 10", "wrong_numbers"),
        ("2 * 3 = 6 ; 6 + 4 = 10", "wrong_numbers"),
        ("1 + 2 = 3 ; 3 + 3 = 6 ; 6 - 4 = 2", "wrong_value"),
        ("1 + 2 = 3 ; 3 + 3", "syntax"),
    ],
)
def test_step_traces(trace, reason):
    assert STEPS.judge(Puzzle((1, 2, 3, 4), 10), trace).reason == reason


def test_both_openings_are_recorded_and_the_format_chooses():
    problem = Puzzle((1, 2, 3, 4), 10)
    steps = STEPS.judge(problem, "2 * 3 = 6 ; 4 + 6 = 10 ; 10 * 1 = 10")
    assert (steps.trace_opening, steps.answer_opening, steps.family) == ("2*", "4+", "2*")
    direct = DIRECT.judge(problem, " (4 + 2 * 3) * 1\n")
    assert (direct.trace_opening, direct.answer_opening, direct.family) == ("2*", "4+", "4+")
    switched = THINK.judge(Puzzle((30, 20, 7), 43), "7 * 20 = 140, no. <answer>30 + 20 - 7</answer>")
    assert (switched.correct, switched.entrance, switched.family) == (True, "7*", None)


@pytest.mark.parametrize("task", [STEPS, DIRECT], ids=["steps", "direct"])
def test_enumeration_and_labelling_agree(task):
    for problem in held_out(task, 25, seed=1):
        for solution in task.solutions(problem):
            read = task.judge(problem, solution.text)
            assert read.correct and read.listed
            assert (read.family, read.canonical, read.distinct) == (
                solution.family,
                solution.canonical,
                solution.distinct,
            )
            assert solution.text.startswith(tuple(task.entrances(problem)[solution.family]))


def test_the_step_format_lists_exactly_the_traces_within_its_limits():
    def traces(available, target):
        if len(available) == 1:
            yield from [()] if available == [target] else []
        for i, a in enumerate(available):
            for j, b in enumerate(available):
                rest = [x for k, x in enumerate(available) if k not in (i, j)]
                for operator, c in {"+": a + b, "-": a - b, "*": a * b, "/": a / b}.items():
                    if i != j and c == int(c) and 1 <= c <= 60:
                        yield from (
                            (f" {a} {operator} {b} = {int(c)}", *more) for more in traces([*rest, int(c)], target)
                        )

    for problem in held_out(STEPS, 15, seed=2):
        expected = {" ;".join(steps) for steps in traces(list(problem.numbers), problem.target)}
        assert {solution.text for solution in STEPS.solutions(problem)} == expected


def test_roles_name_the_slot_that_is_predicted():
    def roles(task, problem, *pieces):
        return [task.reading(problem).after("".join(pieces[:n])).role.value for n in range(len(pieces) + 1)]

    assert roles(DIRECT, Puzzle((4, 45, 12), 61), " (", "4", "5", " +", " 1", "2", ") +", " 4", " ") == [
        *("first_operand", "first_operand", "boundary", "first_operator"),
        *("second_opening", "second_opening", "second_opening", "later_choice", "later_choice", "other"),
    ]
    assert DIRECT.reading(Puzzle((4, 45, 12), 61)).after(" 1").role == "first_operand"
    assert roles(STEPS, Puzzle((2, 3, 9), 21), " 2", " *", " 9", " =", " 1", "8", " ;", " 3", " +", " 18 = 21") == [
        *("first_operand", "first_operator", "later_choice", "other", "computed", "computed", "other"),
        *("second_opening", "second_opening", "later_choice", "other"),
    ]
    assert roles(THINK, Puzzle((2, 3, 9), 21), " Let me", " try:", " 9") == [
        *("preamble", "preamble", "first_operand", "first_operator")
    ]


def test_evaluation_problems_are_disjoint_from_training_problems():
    training = set(training_candidates(STEPS, seed=0))
    evaluation = held_out(STEPS, 200, seed=5)
    assert len(training) > 10_000
    assert len(set(evaluation)) == 200
    assert not training & set(evaluation)
    assert held_out(STEPS, 20, seed=5) == evaluation[:20] != held_out(STEPS, 20, seed=6)


def test_a_format_file_extends_a_built_in_one_and_its_faults_are_named(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('extends = "think"\nprompt = "{numbers} to {target} in \\\\boxed{}"\n[sampling]\ntop_p = 1')
    format = load_format(str(path))
    assert (format.name, format.sampling.top_p, format.sampling.temperature) == ("mine", 1, 0.7)
    assert Countdown(format).prompt(Puzzle((1, 2), 3)) == r"1, 2 to 3 in \boxed{}"
    path.write_text('extends = "think"\n[sampling]\ntop-p = 1')
    with pytest.raises(InputError, match=r"unknown key 'sampling\.top-p'. Did you mean 'top_p'"):
        load_format(str(path))
    path.write_text('extends = "direct"\n[problems]\nsizes = [2]\nnumbers = [1, 2]\ntargets = [90, 99]')
    with pytest.raises(InputError, match="Only 0 solvable"):
        choose_problems(Countdown(load_format(str(path))), Study(base="a", rl="b", problems=5))


def test_the_verifier_agrees_with_the_recorded_game_of_24_labels(shared_data):
    rows = list(map(json.loads, (shared_data / "game24" / "gpt4-completions.jsonl").read_text().splitlines()))
    ours = [THINK.judge(Puzzle(tuple(row["numbers"]), row["target"]), row["completion"]).correct for row in rows]
    assert ours == [row["recorded_correct"] for row in rows]


@pytest.mark.parametrize(
    ("completion", "by_last", "by_first"),
    [
        ("<ANSWER>(7-3)*5</ANSWER>", True, True),
        ("<answer>5(7 - 3)</answer>", True, True),
        ("<answer>(7 - 3)5</answer>", True, True),
        ("<answer>(7-3)*5</answer>\n<think>Once more.</think>\n<answer>(7-", True, True),
        ("<answer>(7-3)*5</answer><|endoftext|>Next: <answer>1+2</answer>", True, True),
        ("\\boxed{(7-3)*5}\nSo the answer is 20.", True, True),
        (r"\boxed{(7-3)*5} again \boxed{(7-", True, True),
        (r"\boxed{\displaystyle \bigl(7-3\bigr) \times 5}", True, True),
        ("(7-3)*5</answer>", True, True),
        ("Answer: **(7-3)*5** = 20", True, True),
        ("The answer is (7-3)*5. Hope that helps!", True, True),
        ("<answer>7+3+5</answer> No. <answer>(7-3)*5</answer>", True, False),
        ("Answer: (7-3)*5\nOr rather, the answer is 7+3+5", False, True),
    ],
)
def test_which_answer_counts(completion, by_last, by_first):
    last = load_format("think").counting("last")
    judged = [Countdown(format).judge(Puzzle((3, 5, 7), 20), completion) for format in (last, last.counting("first"))]
    assert [judgement.correct for judgement in judged] == [by_last, by_first]
