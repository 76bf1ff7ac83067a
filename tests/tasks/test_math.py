import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from entrance_lens import InputError, load_format, score_files
from entrance_lens.tasks.files.problem_files import read_problems
from entrance_lens.tasks.math import grading
from entrance_lens.tasks.math.answer_spans import AnswerReader
from entrance_lens.tasks.math.math_task import Math
from entrance_lens.tasks.text.text_task import TextProblem

MATH = Math(load_format("math").without_template())


@pytest.mark.parametrize(
    ("answer", "completion", "reason"),
    [
        ("1,200", "So she pays $1200.", None),
        (r"\frac{1}{2}", r"1 - 0.5 = 0.5, so \boxed{0.5}", None),
        ("27.0", r"\boxed{27}", None),
        (r"$2\sqrt{2}$", r"\boxed{\sqrt{8}}", None),
        (r"Halve it to get \boxed{4}.", "The answer is 4", None),
        ("18", r"\boxed{19}", "wrong_value"),
        ("18", "I cannot say.", "no_answer"),
    ],
)
def test_answers_as_benchmarks_and_models_write_them(answer, completion, reason):
    judgement = MATH.judge(TextProblem("q", answer), completion)
    assert (judgement.correct, judgement.reason) == (reason is None, reason)


def test_a_timeout_is_counted_as_one_in_any_thread(monkeypatch):
    monkeypatch.setattr(grading, "TIMEOUT_SECONDS", 1)
    tower = r"\boxed{9^{9^{9^{9^{9}}}}}"
    assert grading.verify("1", tower) == ("timeout", None)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(grading.verify, ["1", "2"], [tower, "2"])) == [("timeout", None), (None, "2")]


def test_a_completion_is_not_run_as_code(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for text in (code, rf"\boxed{{{code}}}", rf"$\text{{{code}}}$", f"The answer is {code}"):
        assert not MATH.judge(TextProblem("q", "123456789"), text).correct
    assert list(tmp_path.iterdir()) == []


def test_problem_files_in_the_layouts_of_the_benchmarks(tmp_path):
    rows = [
        {"question": "A?", "answer": "2 * 9 = 18\n#### 18"},
        {"problem": "B?", "solution": "long", "answer": 27.0},
        {"question": "E?", "answer": "1\u00a0200"},
        {"question": "F?", "answer": "4.5e3"},
        {"question": "C?", "final_answer": ["$1$", "2"]},
        {"prompt": [{"role": "user", "content": "D?"}], "reward_model": {"ground_truth": "5"}},
    ]
    (path := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = [(problem.question, problem.answer) for problem in read_problems(path, MATH)]
    assert found == [("A?", "18"), ("B?", "27.0"), ("E?", "1200"), ("F?", "4500"), ("C?", "$1$, 2"), ("D?", "5")]


def test_a_countdown_format_is_refused():
    with pytest.raises(InputError, match=r"needs \{problem\}"):
        Math(load_format("think"))


@pytest.mark.parametrize(
    ("answer", "completion", "correct"),
    [
        (r"\$7", r"It costs $\boxed{7}$.", True),
        (r"\$41,\!200", r"\boxed{41200\,}", True),
        (r"\$12.40", r"\boxed{\$12.4}", True),
        (r"It is $\boxed{3.2e26}$ watts.", r"\boxed{3.2 \times 10^{26}}", True),
        (r"It is $\boxed{3.2e26}$ watts.", r"\boxed{3.2 \times 10^{27}}", False),
        (r"\boxed{6e-3}", r"\boxed{0.006}", True),
        (r"\boxed{2e-1}", r"\boxed{2e - 1}", True),
        ("-1./3", r"\boxed{-\frac{1}{3}}", True),
        ("4e-7", r"\boxed{4 \times 10^{-8}}", False),
        ("2.5e-19", r"\boxed{25 \cdot 10^{-20}}", True),
        ("0", r"\boxed{0.0000001}", False),
        (r"\frac{1}{10^{20}}", r"\boxed{\frac{1}{10^{21}}}", False),
        ("(4e-8, 1)", r"\boxed{(5e-8, 1)}", False),
        (r"\frac{1}{3}", r"\boxed{0.333333}", True),
        ("123456789012345678901", r"\boxed{123456789012345678902}", False),
        ("12", r"\boxed{10}. Wait, I dropped a term: \boxed{12}.", True),
        ("10, 12", r"\boxed{10}. Wait, I dropped a term: \boxed{12}.", False),
        ("10, 12", r"$x = \boxed{12}$ or $x = \boxed{10}$", True),
        ("12", "The final answer is $10$. I hope that holds. No: \\[\\boxed{12}\\]", True),
        ("12", r"\boxed{12}. Again, \boxed{1", True),
        ("12", r"Put it in \boxed{}: \boxed{12}, as \boxed{} asks", True),
        (r"2\sqrt{5}", r"<think>\boxed{3}</think> <ANSWER>\sqrt{20}</ANSWER>", True),
        ("33", "<answer>She has 33 apples.</answer> <answer>3", True),
        ("14", r"\boxed{14}<|endoftext|>Human: And 2 + 3? \boxed{5}", True),
        ("14", "\\boxed{14}\nQuestion: And 2 + 3? \\boxed{5}", True),
        ("14", "The answer is 14.\n" + "So be it, 3 times. " * 500, True),
        (r"2\sqrt{3}", r"Answer: 2\sqrt{3}", True),
        ("2", "ANSWER: 2x+1", False),
        ("(3,4)", "**Answer:** (3, 4)", True),
        ("-5", "Answer: −5", True),
        ("18", "The answer is **18** (9 eggs at 2 each).", True),
        ("18", "The final answer is 17. Wait, no.\nAnswer: 18", True),
        ("14", "Answer: 3 + 4 = 7\nTwice that is 14", True),
        ("C", "Since 3*4=12, the answer is (C).", True),
        ("C", r"\boxed{\textbf{(C)}\ 12}", True),
        (r"\text{(C)}", r"\boxed{C}", True),
        (r"\text{(C)}", r"\boxed{\text{(B)}}", False),
        ("12", r"\boxed{\textbf{(C)}\ 12}", True),
        ("5", r"<think>Put it in <answer> and </answer>.</think> \boxed{5}", True),
        ("4", "<think>Maybe \\boxed{4}. No.</think>\nThe answer is 5.", False),
        ("4t", r"\boxed{4}", False),
        ("3", r"\boxed{5-2t}", False),
        ("x+2h", r"\boxed{2h + x}", True),
        ("x+2h", r"\boxed{x+2}", False),
        (r"\frac{37}{4} m", r"It is $\frac{37}{4} m$.", True),
        ("12", r"\boxed{12 m}", True),
        ("1+2i", r"\boxed{1+2\mathrm{i}}", True),
        ("18", "<answer>18 dollars</answer>", True),
        ("18", r"\boxed{\text{18 dollars}}", True),
        ("30", r"\boxed{30°}", True),
        ("12", r"\boxed{12 cm^2}", True),
        ("1000", r"\boxed{1\,000.}", True),
        (r"2\sqrt{3}", r"\boxed{2√3}", True),
        (r"\frac{38}{45}", r"\boxed{0.8\overline{4}}", True),
        ("east", r"\boxed{seat}", False),
        (r"\text{East}", r"\boxed{east}", True),
        ("abc", r"\boxed{cba}", True),
        ("4:30", r"\boxed{2:15}", False),
        (r"4:30 \text{ p.m.}", r"\boxed{4:30 \text{ a.m.}}", False),
        ("5000000", r"\boxed{5\text{ million}}", True),
        ("5", r"\boxed{5 \text{ cm or } 7 \text{ cm}}", False),
        ("3, 4", r"\boxed{3 \text{ cm}, 4 \text{ cm}}", True),
        ("45,135", r"\boxed{45, 135}", True),
        ("[-2,7]", r"\boxed{-2\le x\le 7}", True),
        ("1320_{4}", r"\boxed{1320_5}", False),
        ("1320_{4}", r"\boxed{1320_4}", True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_math_verify_alone_misjudges(answer, completion, correct):
    problem = MATH.read({"problem": "q", "answer": answer, "prompt": None})
    assert MATH.judge(problem, completion).reason == (None if correct else "wrong_value")


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("fixtures/grading/*")), ids=lambda path: path.stem
)
def test_each_kind_of_misreading_gives_its_rows_label(path):
    samples = score_files(path, task="math").table("samples")
    assert samples["correct"].tolist() == samples["recorded"].tolist()


@pytest.mark.parametrize(
    ("answer", "completion"),
    [
        ("905", r"\boxed{418 + 487}"),
        ("905", "The answer is 418 + 487."),
        ("905", "<answer>x = 418 + 487</answer>"),
        ("905", "I cannot do $418 + 487$."),
        ("905", "What is 418 plus 487?"),
        ("487", "418 + 487 ="),
        ("418", "We begin with 418 +"),
        ("15", r"\boxed{\frac{10 + 20}{2}}"),
        ("42", r"I do not know \(6 \times 7\)."),
        ("42", "I do not know 6 x 7."),
        ("21", "I cannot work out 84 / 4."),
        ("1024", "I cannot work out 2^10."),
        ("4", r"We want $\sqrt{16}$."),
        ("5", "With 5 apples each, the total is 5 * 3"),
        ("20", r"<think>\boxed{20}</think> \boxed{10 + 10}"),
    ],
)
def test_an_unfinished_calculation_is_no_answer(answer, completion):
    assert MATH.judge(TextProblem("q", answer), completion).reason == "no_answer"


@pytest.mark.parametrize(
    ("question", "answer", "completion", "correct"),
    [
        ("q", "1024", r"\boxed{2^{10}}", True),
        ("q", "2^{9}-1", "It is $-1 + 2^9$.", True),
        ("q", "905", "The answer is 418 + 487, which is 905.", True),
        ("q", "30", "She has 30 left (50 - 20).", True),
        ("q", "5", "There are 5 such $n$.", True),
        ("q", "18", "She pays $5 and gets $18.", True),
        ("q", "18", "When $x = 3$, $y = 18$.", True),
        ("q", "3", "She swims 3 times a week.", True),
        ("q", "1200", "That makes 1 200 in all.", True),
        ("q", "-4", "It falls to -4 degrees.", True),
        ("q", "12", "The area is 12 m^2.", True),
        ("q", "2", "Thus $k - 1 = 1,$ and $k = 2.$", True),
        ("q", "2", "So $x = 3$ or $x = 2$.", False),
        ("q", r"\log_2 n", r"It is $\log _{2} n$.", True),
        ("q", "2, 3", "So $x = 3$ or $x = 2$.", True),
        ("q", "(3, 4)", "The point is (3, 4).", True),
        ("q", r"2\sqrt{3}", r"Its side is 2\sqrt{3} long.", True),
        ("q", "2", "The answer is 2 or 3.", False),
        ("q", "6", "Answer: The cost of 3 pens is $6.", True),
        ("q", "18", "The answer is 18 dollars for 9 eggs.", True),
        ("q", "18", "The answer is 18 (nine eggs sold).", True),
        ("q", "13", "Answer: She has 16 eggs.\nShe eats 3.\nSo 13 are left.", True),
        ("q", "5", "Answer: x = 5\nThat took 2 steps.", True),
        # Equations
        ("q", "5", r"\boxed{x = 5}", True),
        ("q", "1200", r"\boxed{x = 1,200}", True),
        ("q", "5", r"\boxed{f(-2) = 5}", True),
        ("q", "30", r"\boxed{\angle ABC = 30^\circ}", True),
        ("q", "25", r"\boxed{x^2 + y^2 = 9 + 16 = 25}", True),
        ("q", "(1,2)", r"\boxed{(x, y) = (1, 2)}", True),
        ("q", "(x+1)^2", r"\boxed{x^2+2x+1 = (x+1)^2}", True),
        ("q", "y = 2x + 1", r"\boxed{y - 2x = 1}", True),
        ("Find $m+n$.", "33", r"\boxed{m + n = 33}", True),
        ("How many lines?", "1", r"\boxed{x + y = 1}", False),
        ("Solve $x^2 = 4$.", "4", r"\boxed{x^2 = 4}", False),
        ("q", "13", "So we must solve 2x + 3 = 13.", False),
        # Marks
        ("q", "14", "#### 1. Add\n6 + 8 = 14\n#### Conclusion\nThere are 14.", True),
        ("q", "1400", "So. #### $1,400\nDone in 2 steps.", True),
        ("q", "20", r"<think>\boxed{20}</think> That was easy.", True),
        ("q", "36", "Answer: *36*", True),
        ("q", "Yes", "yes.", True),
        ("q", "Yes", "No.", False),
        ("q", "36", "So there are **36**!", True),
        ("q", "120", "The answer is 5!", False),
        ("q", "120", "The answer is $5!$", True),
        ("q", "10!", "The answer is 10!", True),
        # Notation
        ("q", "-1.25", r"\boxed{-1 1/4}", True),
        ("q", "1 1/4", r"\boxed{1.25}", True),
        ("q", "5/4", r"\boxed{1\dfrac{1}{4} \text{ cups}}", True),
        ("q", "0.125", r"\boxed{12.5\%}", True),
        ("q", r"12.5\%", r"\boxed{12.5}", True),
        ("q", "12.5", "That is 12.5 percent of it.", True),
        ("q", r"50\%", r"\boxed{0.5\%}", False),
        ("q", "C", r"\boxed{(B) Circle}", False),
        ("q", "C", r"\boxed{(C) or (B)}", False),
        ("q", "C", "The answer is C because A is a line.", True),
        ("q", "C", "A line cannot be, so I pick (C).", True),
        ("q", "14", "Answer: C) 14", True),
        ("q", "2", r"\boxed{2ab}", False),
        ("q", "2ab", r"\boxed{2}", False),
        ("q", "4m", r"\boxed{4}", False),
        ("q", "12 m", r"\boxed{12}", True),
        ("How long is the rope?", "12", "The answer is 12m.", True),
        ("Simplify 4m - 4m + 4.", "4", r"\boxed{4m}", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_which_span_is_the_answer_and_what_it_states(question, answer, completion, correct):
    assert MATH.judge(TextProblem(question, answer), completion).correct == correct


@pytest.mark.parametrize("piece", ["1 ", "(", "$", "1+", "\\(", "{", "*", "#### ", "a ", "\\text{", "1,", "x=", "~"])
@pytest.mark.parametrize("frame", ["{}", "Answer: {}", "\\boxed{{1{}1}}"])
def test_a_completion_that_repeats_itself_is_read_quickly(piece, frame):
    start = time.process_time()
    for repeats in (9_000 // len(piece), 200_000):
        AnswerReader("7", "q").stated_in(frame.format(piece * repeats))
    assert time.process_time() - start < 3


def test_the_first_answer_can_count_instead():
    first = Math(load_format("math").counting("first"))
    assert first.judge(TextProblem("q", "10"), r"\boxed{10}. Wait: \boxed{12}").correct
    assert first.judge(TextProblem("q", "10"), "Answer: 10\nNo, the answer is 12").correct
    assert first.judge(TextProblem("q", "10"), "#### 10\nAnd 5 + 7?\n#### 12").correct


@pytest.mark.parametrize("answer", [float("nan"), "NaN", ""])
def test_a_missing_gold_is_refused(answer):
    with pytest.raises(InputError, match="the answer is empty"):
        MATH.read({"problem": "q", "answer": answer, "prompt": None})


def test_a_grader_that_cannot_work_is_no_wrong_answer(monkeypatch):
    def broken(*_, **__):
        raise AttributeError("Can't pickle local object")

    MATH.judge(TextProblem("q", "7"), "8")
    monkeypatch.setattr("math_verify.verify", broken)
    assert grading.verify("7", "71") == ("grader_error", None)
    grading._require_a_working_grader.cache_clear()
    with pytest.raises(InputError, match=r"math-verify does not work here .*pickle"):
        grading.verify("7", "72")


def test_an_answer_is_graded_once_however_it_is_reached(monkeypatch):
    graded = []
    monkeypatch.setattr(grading, "_verify", lambda *given: graded.append(given) or ("timeout", None))
    for attempt in range(3):
        grading.verify("1", rf"Attempt {attempt}: \boxed{{8^{{8^{{8^8}}}}}}")
    assert len(graded) == 1


@pytest.mark.parametrize(
    ("text", "written", "calculation"),
    [
        (r"A = \frac{1}{2} \times b \times h = \frac{1}{2} \times 6 \times 4", r"1}{2} \times", "1/2*6"),
        (r"So 5 + 3k = 2x - 1, and 3 \cdot 4 = 12", r"3 \cdot", "3*4"),
        (r"0.\overline{6} \div 0.\overline{3} is 2 \div 1", r"2 \div", "2/1"),
        (r"\sqrt{3^2 + 4^2} = \sqrt{9 + 16}", "9 +", "9+16"),
        (r"It is \frac{3}{5} of it, so n = \frac{120}{40} = 3", "120}{", "120/40"),
        (r"\sqrt{2} \times 3, f(2) + 1, x^{1+2+3}, 2 \times 3! and 2(5) + 1", "2(", "2*5"),
        (r"26^\circ + 10^\circ", r"26^\circ +", "26+10"),
        (r"We want \(17 \times 3 - 2\). First, \(51 - 2\)", "51 -", "51-2"),
        (r"We want \(17 \times 3 - 2 = 49\)", r"17 \times", "17*3"),
        ("In 3-5 days, 4 teams * 5 players = 20", "4 teams *", "4*5"),
    ],
)
def test_the_entrance_is_a_calculation_on_plain_numbers(text, written, calculation):
    first, *_ = MATH.openings(TextProblem(r"What is $17\cdot3-2$?"), text)
    assert (text[first.start : first.end], first.calculation) == (written, calculation)


def test_real_math_completions_agree_with_their_labels_but_for_one_wrong_label(shared_data):
    samples = score_files(shared_data / "math" / "completions.jsonl", task="math").table("samples")
    differing = samples[samples["correct"] != samples["recorded"]]
    assert (len(samples), differing["answer"].tolist()) == (400, ["10{,}000"])  # It wrote \boxed{10000}.


def test_real_gsm8k_completions_agree_with_all_their_labels(shared_data):
    samples = score_files(shared_data / "gsm8k" / "completions.jsonl", task="math", checkpoint="all").table("samples")
    assert (samples["correct"] == samples["recorded"]).sum() == 2640


def test_a_helper_process_that_died_is_replaced():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(grading.verify, r"\frac{1}{4}", "0.25").result()[0] is None
        grading._helper().kill()
        grading._helper().wait()
        assert pool.submit(grading.verify, r"\frac{1}{8}", "0.125").result()[0] is None
