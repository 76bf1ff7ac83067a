"""Which side of the entrance a position is on, told from the text before it, so that it can gate sampling."""

from dataclasses import replace
from functools import partial

from entrance_lens.engine.prompts import Prompt
from entrance_lens.hooks import Role
from entrance_lens.probes.inputs.exact import Case
from entrance_lens.tasks.lines import AnyLine

UP_TO_ENTRANCE, PAST_ENTRANCE = Role.PREAMBLE, Role.OTHER
SETTLED_AFTER = 16
"""Once so many characters follow an entrance, the rest of the completion is not read. That keeps long ones cheap."""


def prompt_with_sides(case: Case) -> Prompt:
    """The case's prompt, with only two roles for what is written: `UP_TO_ENTRANCE` and `PAST_ENTRANCE`.

    A text is past the entrance if what usually follows one would make its end the entrance.
    """
    settled: dict[int, set[str]] = {}  # By length, the starts of completions that are past the entrance for good.
    may_have_opened = AnyLine(partial(case.task.may_open, case.problem))

    def is_settled(text: str) -> bool:
        return any(text[:length] in starts for length, starts in settled.items())

    def role_after(text: str) -> Role:
        if is_settled(text):
            return PAST_ENTRANCE
        if not may_have_opened(text, case.prompt.ahead):
            return UP_TO_ENTRANCE
        openings = case.task.openings(case.problem, text + case.prompt.ahead)
        if not openings or openings[0].end > len(text):
            return UP_TO_ENTRANCE
        if len(text) >= (length := openings[0].end + SETTLED_AFTER):
            settled.setdefault(length, set()).add(text[:length])
        return PAST_ENTRANCE

    return replace(case.prompt, role_after=role_after, is_settled=is_settled)
