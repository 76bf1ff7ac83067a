"""Samples that another engine drew, as the tokens that the study's own sampler would have kept.

On average a model finds its own samples at least as likely as any other model does. So samples that the other
checkpoint finds clearly likelier were given under the wrong name, and would reverse every verdict.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from entrance_lens.engine.prompts import Prompt
from entrance_lens.errors import InputError
from entrance_lens.hooks import Sampling, Tree, score
from entrance_lens.measuring.cases import Case, Trace
from entrance_lens.models.checkpoint import Checkpoint
from entrance_lens.runs.manifest import BASE, RL, digest
from entrance_lens.studies.study import Study
from entrance_lens.tasks.files import file_lists
from entrance_lens.tasks.files.columns import lookup
from entrance_lens.tasks.files.completion_files import Completion, CompletionFiles
from entrance_lens.tasks.files.problem_files import ProblemIndex, UnknownPrompt
from entrance_lens.tasks.task import Problem

LEAST_CUT_LENGTH = 0.9
"""As a share of the study's length limit. Text that is tokenized again may be a little shorter than it was."""
SAMPLES_SCORED, TOKENS_SCORED = 256, 512
FLOOR = math.log(1e-4)
"""For a token outside top-p, where another engine's rounding may have put it."""
LEAST_NATS = math.log(1e6)
"""A model's own samples, taken together, are a million times likelier under another at most once in a million."""
STANDARD_ERRORS = 2
"""So that a few odd samples cannot decide."""


@dataclass(frozen=True)
class GivenSamples:
    traces: dict[str, list[Trace]]
    """By the problem's key."""
    fingerprint: str
    note: str
    """Where they are from, and what was left out."""


def read_samples(
    study: Study, cases: Sequence[Case], limit: int, *, is_budget: bool
) -> tuple[dict[str, GivenSamples], int]:
    """By label, the study's files of samples, and its length limit.

    Without a budget the limit is the one that the files were drawn with, if that cut any sample off. Otherwise it is
    enough for the longest.
    """
    files = study.samples_from or {}
    given = {label: _read_file(file, cases, study.samples, study.columns) for label, file in files.items()}
    traces = [trace for samples in given.values() for group in samples.traces.values() for trace in group]
    if not is_budget:
        cut_at = [len(trace.ids) for trace in traces if trace.truncated]
        limit = max(cut_at) if cut_at else max(limit, *(len(trace.ids) for trace in traces))
    return {label: _within(limit, samples, files[label]) for label, samples in given.items()}, limit


def _within(limit: int, given: GivenSamples, source: str) -> GivenSamples:
    def cut(trace: Trace) -> Trace:
        if trace.truncated and len(trace.ids) < LEAST_CUT_LENGTH * limit:
            raise InputError(
                f"{source}: a sample was cut off at {len(trace.ids):,} tokens, and this study allows {limit:,}. Its "
                "edited samples would get more room than these had. Give the limit that they were drawn with as "
                "--max-new-tokens."
            )
        return Trace(trace.case, trace.ids[:limit], truncated=trace.truncated or len(trace.ids) > limit)

    return replace(given, traces={key: list(map(cut, group)) for key, group in given.traces.items()})


def _read_file(source: str, cases: Sequence[Case], count: int, columns: Mapping[str, str]) -> GivenSamples:
    """The first `count` completions of each case, in a file, a folder or the files of a pattern."""
    if source == file_lists.STANDARD_INPUT:
        raise InputError("A study reads its samples again when it resumes, so they must be in a file.")
    files = _OfStudy(source, cases, columns)
    by_key = {case.key: case for case in cases}
    traces = defaultdict[str, list[Trace]](list)
    counts = Counter[str]()
    names = dict[str, None]()
    for one in files:
        names[one.checkpoint] = None
        if len(of_problem := traces[one.problem.key]) == count:
            counts["beyond the study's number of samples"] += 1
            continue
        try:
            of_problem.append(_as_drawn(by_key[one.problem.key], one))
        except InputError as error:
            raise InputError(f"{one.place}: {error}") from None
    if len(names) > 1:
        raise InputError(
            f"{source} has samples of several checkpoints, such as {' and '.join([*names][:2])}. Give one's."
        )
    counts |= {"rows of other problems or prompts": files.other_rows, "failed requests": files.failed_requests}
    left_out = ", ".join(f"{number:,} {kind}" for kind, number in counts.items() if number)
    left_out = left_out and f" Left out: {left_out}."
    if short := [case for case in cases if len(traces[case.key]) < count]:
        raise InputError(
            f"{source} has fewer than {count} samples of {len(short)} of the {len(cases)} problems, such as "
            f"{len(traces[short[0].key])} of {short[0].prompt.text[-80:]!r}.{left_out} Draw the rest, or give the "
            "--problems, --format and --samples that it was drawn with."
        )
    note = " ".join([f"were drawn elsewhere, and read from {Path(source).name}.{left_out}", *files.notes])
    return GivenSamples(dict(traces), digest(list(map(_checksum, files.files))), note)


class _OfStudy(CompletionFiles):
    """The completions of a study's problems. A row names one by its request's id, its own columns or its prompt."""

    def __init__(self, source: str, cases: Sequence[Case], columns: Mapping[str, str]) -> None:
        task = cases[0].task
        super().__init__([source], task, columns, None)
        self._by_request = {case.fingerprint: case.problem for case in cases}
        self._by_identity = {task.identity(case.problem): case.problem for case in cases}
        self._by_prompt = ProblemIndex(
            (("", case.problem) for case in cases), task, self.columns, lambda problem: problem
        )

    def _problem(self, row: Any) -> Problem | None:
        if (request := str(lookup(row, "custom_id"))) in self._by_request:
            return self._by_request[request]
        with suppress(InputError):  # A trainer's log has prompts, and no columns of the task's.
            if known := self._by_identity.get(self.task.identity(self._own_problem(row))):
                return known
        if self.columns.get(row, "prompt") is None and lookup(row, "input") is None:
            return None
        with suppress(UnknownPrompt):
            return self._by_prompt.problem_of(row)
        return None


def _as_drawn(case: Case, one: Completion) -> Trace:
    """It ends at its first stop text or end token, unless it was cut off. A server may have dropped either ending."""
    prompt = case.prompt
    codec = case.prompt.codec
    if one.ids is None:
        is_open = not one.truncated and not any(stop in one.text for stop in prompt.stops)
        text = one.text + _closing(case) * is_open
        ids = prompt.encode_exactly(text) if text else ()
    elif min(one.ids) >= 0 and _same_start(codec.decode(one.ids), one.text):
        ids = one.ids
    else:
        raise InputError("its `token_ids` do not spell its text. They are from another tokenizer.")
    end = _end(prompt, ids)
    if end is None and not one.truncated:
        return Trace(case, ids + codec.end_ids[:1], truncated=False)
    return Trace(case, ids[:end], truncated=end is None)


def _closing(case: Case) -> str:
    """The stop text, if it is part of the answer, as a closing tag is."""
    stop = next(iter(case.prompt.stops), "")
    return stop if case.task.format.finite or stop.startswith("</") else ""


def _same_start(decoded: str, text: str) -> bool:
    """A server may trim spaces, special tokens and the stop text, so only the words at the start are compared."""
    ours = "".join(decoded.split())
    theirs = "".join(text.split())
    return theirs[:20] in ours or ours[:20] in theirs or "</think>" in theirs


def _end(prompt: Prompt, ids: Sequence[int]) -> int | None:
    """How many tokens the sample has, with the one that ends it."""
    longest = max(map(len, prompt.stops), default=0)
    tail = ""
    for count, token in enumerate(ids, 1):
        tail = tail[max(0, len(tail) - longest) :] + prompt.codec.piece(token)
        if token in prompt.codec.end_ids or any(stop in tail for stop in prompt.stops):
            return count
    return None


def _checksum(file: str) -> str:
    with Path(file).expanduser().open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def refuse_the_others_samples(label: str, given: GivenSamples, pair: Sequence[Checkpoint], sampling: Sampling) -> None:
    in_turns = [trace for traces in zip(*given.traces.values(), strict=True) for trace in traces][:SAMPLES_SCORED]
    by_label = {name: _logprobs(model, in_turns, sampling) for name, model in zip((BASE, RL), pair, strict=True)}
    other = RL if label == BASE else BASE
    lead = by_label[other] - by_label[label]
    if len(lead) > 1 and lead.sum() > max(LEAST_NATS, STANDARD_ERRORS * lead.std(ddof=1) * math.sqrt(len(lead))):
        raise InputError(
            f"The samples that are given for '{label}' are likelier under '{other}', by {lead.mean():.2f} nats a "
            f"sample over {len(lead)} of them. The files of --samples-from seem to be exchanged. If they are not, "
            "give the prompt, temperature and top-p that they were drawn with."
        )


@torch.no_grad()
def _logprobs(model: Checkpoint, traces: Sequence[Trace], sampling: Sampling) -> np.ndarray:
    trees = [Tree(trace.case.prompt, [trace.ids[:TOKENS_SCORED]]) for trace in traces]
    return np.array([float(scored.token_logprobs.clamp(min=FLOOR).sum()) for scored in score(model, trees, sampling)])
