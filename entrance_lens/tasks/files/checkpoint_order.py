"""The training order of checkpoints, as far as their names say it."""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import reduce

_STARTS = ("base", "pretrained", "init", "initial", "ref", "reference", "sft")
_START_WORDS = {"base", "before", "pretrained"}
_STEP_WORDS = {"step", "steps", "checkpoint", "ckpt", "epoch", "iter", "iteration"}
_LATER_WORDS = {"rl", "rlvr", "grpo", "ppo", "dapo", "rloo", "after", "trained", "final", "last"} | _STEP_WORDS
"""A name or path that has a start word and none of these, as `qwen_base` does, is the base's."""
_ENDS = ("final", "last")
_NUMBER = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?)([kK](?![A-Za-z]))?")
_STEP = re.compile(rf"(?:{'|'.join(_STEP_WORDS)}|rl)[-_= ]?{_NUMBER.pattern}(?![a-z0-9]|\.[0-9])", re.IGNORECASE)


def in_training_order(names: Sequence[str]) -> list[str]:
    """Names that differ only in numbers are sorted among their own places. A few usual names go first or last.

    >>> in_training_order(["step_1k", "final", "step_500", "SFT", "step_0.5", "base"])
    ['base', 'SFT', 'step_0.5', 'step_500', 'step_1k', 'final']
    """
    ordered = list(names)
    for pattern in set(map(_pattern, names)):
        places = [place for place, name in enumerate(names) if _pattern(name) == pattern]
        for place, name in zip(places, sorted((names[place] for place in places), key=_numbers), strict=True):
            ordered[place] = name
    shared = _shared_words(names)
    return sorted(ordered, key=lambda name: _stage(name, shared))


def base_by_name(names: Sequence[str]) -> str | None:
    """The one that is called the base, or is the only one not called trained, or has the earliest step.

    >>> [base_by_name(names) for names in (["q-grpo", "q"], ["step_20", "step_5"], ["seed0", "seed1"], ["a", "b"])]
    ['q', 'step_5', None, None]
    """
    shared = _shared_words(names)
    ordered = in_training_order(names)
    first_stage = _stage(ordered[0], shared)
    earliest = [name for name in ordered if _stage(name, shared) == first_stage]
    if len(earliest) == 1:
        return earliest[0]
    differ_only_in_steps = len({_STEP.sub("#", name).lower() for name in earliest}) == 1
    if differ_only_in_steps or all(map(_NUMBER.fullmatch, earliest)):
        return earliest[0]
    untrained = [name for name in earliest if not (_words(name) - shared).keys() & _LATER_WORDS]
    return untrained[0] if len(untrained) == 1 else None


def step_of(name: str) -> int | None:
    """
    >>> step_of("20"), step_of("global_step_20"), step_of("qwen2")
    (20, 20, None)
    """
    step = re.fullmatch(r"(?:(?:global_)?step[-_]?|checkpoint[-_]?)?([0-9]{1,18})", name)
    return int(step[1]) if step else None


def in_stretches(steps: Sequence[str], count: int, kept_apart: Collection[str]) -> dict[str, str]:
    """For each of these steps in order, the name of its stretch of neighbouring steps. There are about `count`.

    >>> in_stretches(["1", "2", "3", "4"], 2, kept_apart=["4"])
    {'1': 'steps 1-2', '2': 'steps 1-2', '3': '3', '4': '4'}
    """
    stretch_of = {step: step if step in kept_apart else place * count // len(steps) for place, step in enumerate(steps)}
    names: dict[str, str] = {}
    for _, members in itertools.groupby(steps, key=stretch_of.get):
        first, *later = members
        name = f"steps {step_of(first)}-{step_of(later[-1])}" if later else first
        names |= dict.fromkeys([first, *later], name)
    return names


def _pattern(name: str) -> str:
    return _NUMBER.sub("#", name).lower()


def _numbers(name: str) -> list[float]:
    return [float(digits) * (1000 if thousands else 1) for digits, thousands in _NUMBER.findall(name)]


def _words(name: str) -> Counter[str]:
    return Counter(re.findall(r"[a-z]+", name.lower()))


def _shared_words(names: Sequence[str]) -> Counter[str]:
    return reduce(operator.and_, map(_words, names))


def _stage(name: str, shared_words: Counter[str]) -> int:
    telling_words = set(_words(name) - shared_words)
    if telling_words & _START_WORDS and not telling_words & _LATER_WORDS:
        return 0
    return _STARTS.index(name.lower()) if name.lower() in _STARTS else len(_STARTS) + (name.lower() in _ENDS)
