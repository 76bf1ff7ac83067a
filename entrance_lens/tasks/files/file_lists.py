"""Which files a name stands for, which checkpoint each is of, and the training order of those."""

import glob
import itertools
import operator
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from pathlib import Path

from entrance_lens.errors import InputError

STANDARD_INPUT = "-"
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".eval")
COMPRESSED = (".gz", ".zst", ".bz2")
_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9.+-]+"
_NO_ROWS = re.compile(
    r"(state|dataset_info|dataset_dict|logs|listing|eval-set|(.*_)?metrics)\.json|cache-\w+\.arrow|.*\.jsonl\.done"
)
"""What `datasets` and the evaluators keep beside their rows."""
_SHARD = re.compile(
    r"(?:^(?:part|data))?[-_.]?(?:(?:part|shard)[-_]?)?(?P<number>[0-9]+)[-_]of[-_](?P<count>[0-9]+)$"
    r"|(?:^|[-_.])(?:part|shard|chunk|rank|worker|gpu)[-_]?(?P<place>[0-9]+)$",
    re.IGNORECASE,
)
"""What tells one checkpoint's files apart."""
_QWEN = re.compile(r"(?P<run>(?P<settings>.+)_seed[0-9]+(?P<temperature>_t[0-9.]+))_s[0-9]+_e-?[0-9]+")
_INSPECT = re.compile(rf"{_DATE}_.+")
_NAMED_BY_FOLDER = re.compile(
    rf"output-rs[0-9]+(?:_chunk_[0-9]+)?|samples_.+_{_DATE}|results_{_DATE}|{_INSPECT.pattern}"
)
"""The names that NeMo-Skills, lm-evaluation-harness, evalchemy and Inspect give. None says which model it is of."""
_BENCHMARK = re.compile(
    r"(aime|amc|hmmt|gaokao)[-\w]*|(college_|minerva_|sat_|hendrycks_|c)?math(-?500|_oai)?|gsm8k|gsm[-_](hard|plus)"
    r"|olympiadbench|svamp|asdiv|mawps|carp_en|tabmwp|aqua|mmlu_stem|cn_middle_school"
)
"""Qwen2.5-Math has a folder for each of these inside a model's."""
_STARTS = ("base", "pretrained", "init", "initial", "ref", "reference", "sft")
_START_WORDS = {"base", "before", "pretrained"}
_STEP_WORDS = {"step", "steps", "checkpoint", "ckpt", "epoch", "iter", "iteration"}
_LATER_WORDS = {"rl", "rlvr", "grpo", "ppo", "dapo", "rloo", "after", "trained", "final", "last"} | _STEP_WORDS
"""A name or path that has a start word and none of these, as `qwen_base` does, is the base's."""
_ENDS = ("final", "last")
_NUMBER = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?)([kK](?![A-Za-z]))?")
_STEP = re.compile(rf"(?:{'|'.join(_STEP_WORDS)}|rl)[-_= ]?{_NUMBER.pattern}(?![a-z0-9]|\.[0-9])", re.IGNORECASE)


def kind_of(path: Path) -> str | None:
    """The one of `SUFFIXES` that the name ends in, before any compression."""
    return suffix if (suffix := _uncompressed(path).suffix.lower()) in SUFFIXES else None


def files_of(source: str) -> list[str]:
    """The readable files in a folder or matched by a pattern. Any other name stands for itself."""
    path = Path(source).expanduser()
    if source and path.is_dir():
        if not (files := list(_in_folder(path))):
            raise InputError(f"The folder {path} has no file whose name ends in one of: {', '.join(SUFFIXES)}.")
        return files
    if path.exists() or not glob.has_magic(source):
        return [source]
    if not (matches := sorted(glob.glob(str(path), recursive=True))):  # noqa: PTH207
        raise InputError(f"No file matches {source}. Check the pattern.")
    return list(dict.fromkeys(file for match in matches for file in files_of(match)))


def _in_folder(folder: Path) -> Iterator[str]:
    for path in sorted(folder.glob("[!.]*"), key=lambda path: (path.stem, path.suffix)):
        if path.name == "dataset_dict.json" and len(splits := sorted(folder.glob("*/state.json"))) > 1:
            raise InputError(f"The data set in {folder} has several splits. Name one, such as {splits[0].parent}.")
        if path.is_dir() and not path.is_symlink():
            yield from _in_folder(path)
        elif kind_of(path) and not _NO_ROWS.fullmatch(path.name):
            yield str(path)


def checkpoint_of_each(sources: Sequence[str]) -> dict[str, str]:
    """By file, each once: the name of its checkpoint. Shards share one, and files of one name are told by their path.

    >>> checkpoint_of_each(["rl-00000-of-00002.jsonl", "rl-00001-of-00002.jsonl", "base/part_0.jsonl.gz", "sft.csv"])
    {'rl-00000-of-00002.jsonl': 'rl', 'rl-00001-of-00002.jsonl': 'rl', 'base/part_0.jsonl.gz': 'base', 'sft.csv': 'sft'}
    """
    listed = [file for source in sources for file in files_of(source)]
    with_rows = [file for file in listed if not _NO_ROWS.fullmatch(Path(file).name)]  # A shell's `*` lists both.
    files: dict[Path, str] = {}
    for file in with_rows or listed:
        files.setdefault(Path(file).expanduser().resolve(), file)
    wholes = {file: _checkpoint_names(file) for file in files.values()}
    sizes = Counter(wholes.values())
    for file in wholes:
        shard = _SHARD.search(_stem(file))
        is_no_shard = shard and shard["place"] and int(shard["place"]) > sizes[wholes[file]]  # Such as `lora_rank64`.
        if is_no_shard and not _NAMED_BY_FOLDER.fullmatch(_stem(file)):
            wholes[file] = _stem(file), file
    uses = Counter(name for name, _ in set(wholes.values()))
    return {file: name if uses[name] == 1 else path for file, (name, path) in wholes.items()}


def is_named_by_inspect(file: str) -> bool:
    """The logs of all models then lie in one folder, and only their content says whose they are."""
    return bool(_INSPECT.fullmatch(_stem(file)))


def qwen_run_of(file: str) -> str:
    """What Qwen2.5-Math's shards of one run share. A later one repeats the rows of those that it found finished."""
    named = _QWEN.fullmatch(_stem(file))
    return str(Path(file).with_name(named["run"])) if named else file


def _checkpoint_names(file: str) -> tuple[str, str]:
    """A short and a full name for what this file is all of, or is a shard of."""
    folder = Path(file).parent
    stem = _stem(file)
    model_folder = _model_folder(folder)
    model = model_folder.resolve().name
    if qwens := _QWEN.fullmatch(stem):
        return model, str(model_folder / f"{qwens['settings']}{qwens['temperature']}")
    if _NAMED_BY_FOLDER.fullmatch(stem):
        return model, str(model_folder)
    if stem == "output" and model_folder != folder:  # NeMo-Skills with no seeds.
        return model, str(model_folder / stem)
    name = _SHARD.sub("", stem)
    if name == stem:
        return "standard input" if file == STANDARD_INPUT else name, file
    return name or folder.resolve().name, str(folder / name)


def _model_folder(folder: Path) -> Path:
    """The one above the folders of its benchmarks, which NeMo-Skills keeps in `eval-results`."""
    if folder.parent.name == "eval-results":
        return folder.parent.parent
    return folder.parent if _BENCHMARK.fullmatch(folder.name) else folder


def missing_shards(files: Sequence[str]) -> Iterator[str]:
    """A sentence on each set of files whose names say that there are more."""
    numbered = ((file, _SHARD.search(_stem(file))) for file in files)
    sets = Counter(
        (_checkpoint_names(file), int(shard["count"])) for file, shard in numbered if shard and shard["count"]
    )
    for ((name, _), count), found in sets.items():
        if found < count:
            yield f"Only {found} of the {count} shards of '{name}' were given."


def _stem(file: str) -> str:
    return _uncompressed(Path(file)).stem


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in COMPRESSED else path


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
    """Its rank in training: the base, the other `_STARTS`, any other name, and then `_ENDS`."""
    telling_words = set(_words(name) - shared_words)
    if telling_words & _START_WORDS and not telling_words & _LATER_WORDS:
        return 0
    return _STARTS.index(name.lower()) if name.lower() in _STARTS else len(_STARTS) + (name.lower() in _ENDS)
