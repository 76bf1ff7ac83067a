"""A study's settings. A study file, the command line and the Python call all fill in this one class."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveInt,
    StrictInt,
    StrictStr,
    field_validator,
    model_validator,
)

from entrance_lens.analysis.arms import ALPHA, MARGIN
from entrance_lens.errors import InputError
from entrance_lens.pool import Resources
from entrance_lens.probes.built_in import PROBE_NAMES, is_own
from entrance_lens.probes.probe import Probe
from entrance_lens.runs import migrations
from entrance_lens.settings import extended, located, merged, read_toml
from entrance_lens.tasks.files.columns import ColumnNames
from entrance_lens.tasks.files.problem_files import ProblemFile
from entrance_lens.tasks.format import MAX_NEW_TOKENS, MIN_TEMPERATURE
from entrance_lens.tasks.task import DEFAULT_UNIT, Enumerable, Task
from entrance_lens.tasks.text.answers import AnswerRule
from entrance_lens.training.recipe import Recipe, recipe_values
from entrance_lens.user_code import is_in_a_file

FORMAT_VERSION = 1
MAX_PROBLEMS = 5_000
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
AnswerChoice = Annotated[AnswerRule | None, AnyCase]
CoverageUnit = Annotated[Literal["family", "canonical", "distinct"] | None, AnyCase]
_ARM_NAME = re.compile(r"[^\W_][\w +=,-]{0,39}")


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_rows(value: Any) -> Any:
    return ProblemFile.parse(value, "a table of problems") if isinstance(value, dict) else _as_text(value)


def _as_ranges(value: Any) -> Any:
    """A study file may list the ranges, and write a single block as a number."""
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | int) for item in items):
        return value
    return ",".join(str(item).strip().lower() for item in items)


def _as_files(value: Any) -> Any:
    if isinstance(value, str):
        pairs = [pair.partition("=")[::2] for pair in re.split(r",(?=\s*[\w-]+\s*=)", value)]
        if len(value := {label.strip(): file.strip() for label, file in pairs}) < len(pairs) or not all(value.values()):
            raise ValueError("Write base=FILE,rl=FILE, with each checkpoint once")
    return {label.lower(): file for label, file in value.items()} or None if isinstance(value, dict) else value


def _as_name(value: Any) -> str | None:
    """A value that was given in Python is recorded in angle brackets, as a loaded model is."""
    return value if isinstance(value, str | None) else f"<{getattr(value, 'name', None) or type(value).__name__}>"


def _listed(value: Any) -> list[Any]:
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    return [item.strip() if isinstance(item, str) else item for item in items if str(item).strip()]


AsText = BeforeValidator(_as_text)

NameOrValue = Annotated[Any, PlainSerializer(_as_name, when_used="json")]


class StudyFile(Resources):
    """The keys of every study file, whether it names its checkpoints or trains them."""

    format_version: int = FORMAT_VERSION
    problems: StrictInt | StrictStr | ProblemFile = 100
    """How many to generate, or a file or hub data set of them."""
    limit: int | None = Field(default=None, ge=1, le=MAX_PROBLEMS)
    """Study only the first so many that are not left out."""
    unit: CoverageUnit = None
    """What coverage counts. By default, distinct solutions."""
    memory: float | None = Field(default=None, gt=0)
    """Gigabytes of working memory beside the weights."""
    out: Annotated[str | None, AsText] = None

    @field_validator("format_version")
    @classmethod
    def _is_readable(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise ValueError("The file is from a newer release; upgrade entrance-lens")
        return version

    @field_validator("problems", mode="before")
    @classmethod
    def _count_or_file(cls, value: Any) -> Any:
        value = _as_rows(value)
        if isinstance(value, ProblemFile) or (
            isinstance(value, str) and not value.strip().removeprefix("-").isdecimal()
        ):
            return value
        if isinstance(value, bool) or not isinstance(value, int | str) or not 1 <= int(value) <= MAX_PROBLEMS:
            raise ValueError(f"Give a whole number from 1 to {MAX_PROBLEMS:,}, or a file")
        return int(value)

    @property
    def folder(self) -> Path:
        if not self.out:
            raise InputError("No output folder was given. Add --out DIR.")
        return Path(self.out).expanduser()


class Study(StudyFile):
    base: Annotated[str, AsText] = Field(min_length=1)
    """The reference checkpoint."""
    rl: tuple[str, ...]
    """In training order. The last is compared with the base, and the others give the trajectory. It may be empty."""
    steps: tuple[Annotated[int, Field(ge=0)], ...] | None = None
    """The training step of the base and of each RL checkpoint. By default, as their names or files state them."""
    task: NameOrValue = None
    """A built-in name, `FILE.py:NAME`, or the user's object. By default `countdown`, or `text` with an `entrance`."""
    entrance: str | None = None
    """A regular expression whose first match is the entrance."""
    format: Annotated[str | None, AsText] = None
    """A built-in name or a TOML file. By default, one that suits the RL checkpoint."""
    exclude: Annotated[StrictStr | ProblemFile | None, BeforeValidator(_as_rows)] = None
    """Problems to leave out, such as those that a checkpoint trained on."""
    columns: ColumnNames = Field(default_factory=dict)
    """The file's own names for the task's fields."""
    min_solutions: int | None = Field(default=None, ge=1)
    """Study only problems with so many distinct solutions, or under another `unit` so many canonical ones."""
    samples: int = Field(default=64, ge=1, le=10_000)
    samples_from: Annotated[dict[str, Annotated[str, AsText]] | None, BeforeValidator(_as_files)] = None
    """By label, such as `base` and `rl`: a file of that checkpoint's samples, which are then not drawn."""
    traces: int = Field(default=16, ge=1, le=10_000)
    """Free reasoning: how many of each checkpoint's samples of a problem are teacher-forced."""
    temperature: float | None = Field(default=None, ge=MIN_TEMPERATURE)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=1)
    answer: AnswerChoice = None
    """Whether a sample's `first` or `last` answer counts. By default, as the format has it."""
    max_new_tokens: int | None = Field(default=None, ge=1, le=MAX_NEW_TOKENS)
    """A budget. Without one, here or in the format, the study goes on with the samples that are cut off."""
    probes: tuple[NameOrValue, ...] = ("default",)
    """Built-in names, and the user's own as `Probe` values or `FILE.py:NAME`."""
    claims: tuple[NameOrValue, ...] = ()
    """The user's own, as `Claim` values or `FILE.py:NAME`. They are judged beside the built-in ones."""
    canonical_families: bool = False
    attribute: NameOrValue = "auto"
    """`auto` maps the gaps that the samples show. `coverage` maps that in any case, and `entropy` maps nothing else.

    The user's own `Metric`, or `FILE.py:NAME`, takes the place of the teacher-forced metric.
    """
    control: Annotated[str | None, AsText] = None
    """A checkpoint from `train sharpen`. It is studied as RL is, and its map is set beside RL's."""
    groups: Annotated[str | None, BeforeValidator(_as_ranges)] = Field(default=None, min_length=1, max_length=2_000)
    """The map's groups of layers: `thirds`, `blocks`, or ranges such as `0-9,10-19`."""
    alpha: float = Field(default=ALPHA, gt=0, le=1)
    margin: float = Field(default=MARGIN, ge=0, le=1)
    """How much pass@1 a repair may cost."""
    save_residuals: bool = False
    seed: int = Field(default=0, ge=0)
    device: Annotated[str, AnyCase] = "auto"
    device_map: Annotated[str | None, AnyCase] = None
    """`auto` for all GPUs, or devices with commas between. Both checkpoints' blocks are spread over them."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = "auto"

    @field_validator("rl", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [_as_text(name) for name in (value if isinstance(value, list | tuple) else [value])]

    @field_validator("steps", mode="before")
    @classmethod
    def _numbers(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [int(word) if word.isdecimal() else word for word in value.replace(",", " ").split()]
        return value

    @field_validator("probes", mode="before")
    @classmethod
    def _known_probes(cls, value: Any) -> Any:
        probes = [one if is_own(one) else one.lower().replace("-", "_") for one in _listed(value)]
        known = (*PROBE_NAMES, "default", "all")
        if not probes or not all(isinstance(one, Probe) or is_in_a_file(one) or one in known for one in probes):
            raise ValueError(f"The probes are: {', '.join(PROBE_NAMES)}; or default, all, or your own as FILE.py:NAME")
        return probes

    @field_validator("claims", mode="before")
    @classmethod
    def _own_claims(cls, value: Any) -> Any:
        if not all(is_in_a_file(claim) for claim in _listed(value) if isinstance(claim, str)):
            raise ValueError("The built-in claims are always judged. Give your own as FILE.py:NAME")
        return _listed(value)

    @field_validator("attribute", mode="before")
    @classmethod
    def _known_metric(cls, value: Any) -> Any:
        if is_own(value):
            return value
        if (name := value.strip().lower()) not in ("auto", "coverage", "entropy"):
            raise ValueError("Give auto, coverage, entropy, or your own metric as FILE.py:NAME")
        return name

    @property
    def has_python_values(self) -> bool:
        """Whether a probe, metric or task was given as a value, which only this process has."""
        return not all(isinstance(one, str | None) for one in (*self.probes, self.attribute, self.task))


def choose_unit(task: Task, asked: str | None, *, pools: bool = False) -> str:
    """With `pools`, a task that only names its solutions has coverage too: of those that the samples find."""
    if isinstance(task, Enumerable) or (pools and task.traits.names_solutions):
        return asked or DEFAULT_UNIT
    if asked:
        raise InputError("This task lists no solutions, so it has no coverage. Drop --unit.")
    return "entropy"


def study_values(path: Path) -> dict[str, Any]:
    """Paths in a file are taken from that file's own folder. `extends` names another study file to start from."""
    in_the_file = read_toml(path)
    paths = ("base", "rl", "control", "format", "problems", "exclude")
    values = extended(
        in_the_file, path.parent, lambda name, folder: folder / name, paths, lambda parent, child: {**parent, **child}
    )
    values = migrations.without_retired_settings(values)
    out = in_the_file.get("out")
    return values | {"out": str(path.parent / Path(out).expanduser()) if out and isinstance(out, str) else out}


class Experiment(StudyFile):
    arms: dict[str, Recipe] = Field(min_length=1, max_length=200)
    """Each is compared with the first one that starts from the same base."""
    seeds: tuple[NonNegativeInt, ...] = Field(default=(0, 1, 2), min_length=1, max_length=100)
    samples: int = Field(default=64, ge=2, le=10_000)
    samples_between: int | None = Field(default=None, ge=2, le=10_000)
    """In a finite format, for the checkpoints on the way, whose coverage is exact anyway. By default, `samples`."""
    mapped: NonNegativeInt = 32
    """On so many problems, a last checkpoint's loss is attributed, or a thicket's members are compared."""
    votes: tuple[PositiveInt, ...] = ()
    _file: str = ""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if odd := [name for name in self.arms if not _ARM_NAME.fullmatch(name) or name.endswith(" ")]:
            raise ValueError(
                f"An arm's name is its folder: up to 40 letters, digits, spaces and + = , - and not {odd[0]!r}"
            )
        if len({name.casefold() for name in self.arms}) < len(self.arms) or len(set(self.seeds)) < len(self.seeds):
            raise ValueError("No arm and no seed may be given twice")
        if max(self.votes, default=0) > self.samples:
            raise ValueError("There cannot be more votes than samples")
        for name, recipe in self.arms.items():
            members = recipe.thicket.members if recipe.thicket else 1
            if self.samples % members or (self.samples_between or 0) % members:
                raise ValueError(f"The samples must be a multiple of the {members} members of '{name}'")
            if not recipe.results:
                raise ValueError(f"The arm '{name}' only makes a base. Give it a stage to study")
        return self

    @property
    def file(self) -> str:
        return self._file

    def study(self, recipe: Recipe, base: str, trained: str) -> Study:
        """The comparison of one of an arm's checkpoints with its base."""
        values = self.model_dump(include={"problems", "limit", "samples", "unit"})
        values |= recipe.model_dump(include={"task", "format", "columns", "max_new_tokens"})
        exclude = None if isinstance(self.problems, int) else recipe.problems
        values["min_solutions"] = 1
        return Study.parse(values | {"base": base, "rl": trained, "exclude": exclude, "probes": "samples"}, "study")


def parse_experiment(values: Mapping[str, Any], path: Path) -> Experiment:
    """An arm is a recipe's name or a table of recipe keys. The table `recipe` changes every arm."""
    values = located(values, path.parent, ("problems",))
    shared = values.pop("recipe", {})
    arms = values["arms"]
    if isinstance(arms, list) and all(isinstance(name, str) for name in arms):
        arms = {Path(name).stem: name for name in arms}
    if not (
        isinstance(arms, dict) and isinstance(shared, dict) and all(isinstance(a, str | dict) for a in arms.values())
    ):
        raise InputError(f"{path}: `arms` is a list of recipes, or a table of names and recipes, and `recipe` a table.")
    common = recipe_values(shared, path.parent)
    recipes = {}
    for name, arm in arms.items():
        of_arm = {"extends": arm} if isinstance(arm, str) else dict(arm)
        parent = recipe_values({"extends": of_arm.pop("extends", None)}, path.parent)
        recipes[name] = Recipe.parse(
            merged(merged(parent, common), recipe_values(of_arm, path.parent)), f"{path}, arm '{name}'"
        )
    experiment = Experiment.parse(values | {"arms": recipes}, path)
    experiment._file = str(path)
    return experiment
