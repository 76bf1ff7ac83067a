"""The math task: a question, and one gold answer that math-verify compares with a completion's."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from entrance_lens.errors import InputError
from entrance_lens.tasks.math import grading
from entrance_lens.tasks.math.openings import find_math_openings
from entrance_lens.tasks.task import Traits
from entrance_lens.tasks.text.openings import Opening
from entrance_lens.tasks.text.task import QUESTION_COLUMNS, TextProblem, TextTask

_NUMBER = re.compile(r"-?(\d+|\d{1,3}(\s\d{3})+)(\.\d+)?([eE][-+]?\d{1,2})?")


class Math(TextTask):
    columns: Mapping[str, tuple[str, ...]] = {
        "problem": QUESTION_COLUMNS,
        "answer": (
            *("answer", "expected_answer", "final_answer", "reward_model.ground_truth", "ground_truth"),
            *("gold", "gt", "gts", "solution", "target"),
        ),
    }
    traits = Traits("math", reads_answers=True, ahead=" 1")

    def gold(self, problem: TextProblem) -> str:
        return f" \\boxed{{{problem.answer}}}"

    def _answer(self, fields: Mapping[str, Any]) -> str:
        given = fields["answer"]
        answer = ", ".join(map(str, given)) if isinstance(given, list) else str(given)
        if (answer := answer.rpartition("####")[2].strip()).lower() in ("", "nan", "<na>", "null"):
            raise InputError(f"the answer is empty{answer and f' ({answer})'}. Fill it in, or remove the row.")
        if _NUMBER.fullmatch(answer):  # As LaTeX, a space would multiply and an `e` would be Euler's number.
            return f"{Decimal(''.join(answer.split())):f}"
        return answer

    def _calculations(self, text: str, question: str) -> list[Opening]:
        return find_math_openings(text, question)

    def _verify(self, problem: TextProblem, text: str) -> tuple[str | None, str | None]:
        return grading.verify(problem.answer, text, problem.question)
