"""A study's settings. A study file, the command line and the Python call all fill in this one class."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt, StrictStr, field_validator

from entrance_lens.errors import InputError
from entrance_lens.pool import Resources
from entrance_lens.settings import beside, read_toml
from entrance_lens.tasks.problem_files import ColumnNames, ProblemFile
from entrance_lens.tasks.task import Enumerable, Task

FORMAT_VERSION = 1
MAX_PROBLEMS = 5_000
PROBES = (
    *("samples", "first_token", "access", "likelihood", "lens", "staircase", "residuals", "weights", "direct"),
    *("attribution", "sweeps", "heads", "shapley", "trace_attribution", "blends", "controls", "prompts"),
    *("examples", "confidence", "members"),
)
COSTLY = ("staircase", "sweeps", "heads", "shapley", "trace_attribution", "controls")
"""In the default only for a small model in a finite format."""
NEED_SOLUTIONS = ("likelihood", "staircase", "prompts")
FOR_THICKETS = ("samples", "staircase", "prompts", "confidence", "members")
"""And `access` and `likelihood`, in a finite format."""
NEEDS = {"attribution": "access", "sweeps": "access", "heads": "access", "shapley": "access", "controls": "blends"}

Unit = Annotated[
    Literal["family", "canonical", "distinct"] | None,
    BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value),
]


class Study(Resources):
    format_version: int = FORMAT_VERSION
    base: str = Field(min_length=1)
    """The reference checkpoint."""
    rl: tuple[str, ...] = Field(min_length=1)
    """In training order. The last one is compared with the base, and the others give the trajectory."""
    task: str | None = None
    """`countdown`, `math`, `text`, or `FILE.py:CLASS`. By default `countdown`, or `text` if `entrance` is given."""
    entrance: str | None = None
    """A regular expression whose first match is the entrance."""
    format: str | None = None
    """A built-in name or a TOML file. By default, one that suits the RL checkpoint."""
    problems: StrictInt | StrictStr | ProblemFile = 100
    """How many to generate, or a file or hub data set of them."""
    limit: int | None = Field(default=None, ge=1, le=MAX_PROBLEMS)
    """Study only the first so many that are not left out."""
    exclude: StrictStr | ProblemFile | None = None
    """Problems to leave out, such as those that a checkpoint trained on."""
    columns: ColumnNames = Field(default_factory=dict)
    """The file's own names for the task's fields."""
    samples: int = Field(default=64, ge=1, le=10_000)
    traces: int = Field(default=16, ge=1, le=10_000)
    """Free reasoning: how many of each checkpoint's samples of a problem are teacher-forced."""
    temperature: float | None = Field(default=None, gt=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_new_tokens: int | None = Field(default=None, ge=1, le=65_536)
    probes: tuple[str, ...] = ("default",)
    unit: Unit = None
    """What coverage counts. By default, families in a finite format and canonical solutions in free reasoning."""
    canonical_families: bool = False
    attribute: Literal["auto", "coverage", "entropy"] = "auto"
    """`auto` is coverage if the samples show a loss of it, and entrance entropy otherwise."""
    alpha: float = Field(default=0.5, gt=0, le=1)
    margin: float = Field(default=0.02, ge=0, le=1)
    """How much pass@1 a repair may cost."""
    save_residuals: bool = False
    seed: int = Field(default=0, ge=0)
    device: str = "auto"
    device_map: str | None = None
    """`auto` for all GPUs, or devices with commas between. Both checkpoints' blocks are spread over them."""
    memory: float | None = Field(default=None, gt=0)
    """Gigabytes of working memory beside the weights."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    out: str | None = None

    @field_validator("format_version")
    @classmethod
    def _is_readable(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise ValueError("The file is from a newer release; upgrade entrance-lens")
        return version

    @field_validator("base", "format", "out", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("rl", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [cls._path_as_text(name) for name in (value if isinstance(value, list | tuple) else [value])]

    @field_validator("attribute", "device", "device_map", "dtype", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("exclude", mode="before")
    @classmethod
    def _rows(cls, value: Any) -> Any:
        return ProblemFile.parse(value, "a table of problems") if isinstance(value, dict) else cls._path_as_text(value)

    @field_validator("problems", mode="before")
    @classmethod
    def _count_or_file(cls, value: Any) -> Any:
        value = cls._rows(value)
        if isinstance(value, ProblemFile) or (
            isinstance(value, str) and not value.strip().removeprefix("-").isdecimal()
        ):
            return value
        if isinstance(value, bool) or not isinstance(value, int | str) or not 1 <= int(value) <= MAX_PROBLEMS:
            raise ValueError(f"Give a whole number from 1 to {MAX_PROBLEMS:,}, or a file")
        return int(value)

    @field_validator("probes", mode="before")
    @classmethod
    def _known_probes(cls, value: Any) -> Any:
        given = value if isinstance(value, list | tuple) else str(value).split(",")
        names = [name for item in given if (name := str(item).strip().lower().replace("-", "_"))]
        if not names or not set(names) <= {*PROBES, "default", "all"}:
            raise ValueError(f"The probes are: {', '.join(PROBES)}; or default, or all")
        return names


def choose_unit(task: Task, asked: str | None) -> str:
    if isinstance(task, Enumerable):
        return asked or ("family" if task.format.finite else "canonical")
    if asked:
        raise InputError("This task lists no solutions, so it has no coverage. Drop --unit.")
    return "entropy"


def study_values(path: Path) -> dict[str, Any]:
    """Paths in a file are taken from that file's own folder. `extends` names another study file to start from."""
    values = _values(path)
    if (parent := values.pop("extends", None)) is not None:
        inherited = _values(path.parent / str(parent))
        if "extends" in inherited:
            raise InputError(f"{path} extends {parent}, which extends another file. Only one level is read.")
        values = {key: value for key, value in inherited.items() if key != "out"} | values
    return values


def _values(path: Path) -> dict[str, Any]:
    values = beside(read_toml(path), path.parent, ("base", "rl", "format", "problems", "exclude"))
    if isinstance(out := values.get("out"), str) and out:
        values["out"] = str(path.parent / Path(out).expanduser())
    return values
