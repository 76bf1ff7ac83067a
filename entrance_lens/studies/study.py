"""A study's settings. A study file, the command line and the Python call all fill in this one class."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, StrictInt, StrictStr, field_validator

from entrance_lens.settings import Settings, read_toml

FORMAT_VERSION = 1
MAX_PROBLEMS = 5_000
PROBES = (
    *("samples", "first_token", "access", "likelihood", "lens", "staircase", "residuals", "weights", "direct"),
    *("attribution", "sweeps", "heads", "shapley", "blends", "controls", "prompts"),
)
SMALL_MODELS_ONLY = ("staircase", "sweeps", "heads", "shapley", "controls")
"""Left out of the default on a larger model."""
SAMPLED_IN_FREE_REASONING = ("blends", "prompts")
"""Left out of the default on a larger model too, where every arm must be sampled."""
NEEDS = {"attribution": "access", "sweeps": "access", "heads": "access", "shapley": "access", "controls": "blends"}


class Study(Settings):
    format_version: int = FORMAT_VERSION
    base: str = Field(min_length=1)
    """The reference checkpoint."""
    rl: tuple[str, ...] = Field(min_length=1)
    """In training order. The last one is compared with the base, and the others give the trajectory."""
    task: Literal["countdown"] = "countdown"
    format: str | None = None
    """A built-in name or a TOML file. By default, one that suits the RL checkpoint."""
    problems: StrictInt | StrictStr = 100
    """How many to generate, or a file of them."""
    samples: int = Field(default=64, ge=1, le=10_000)
    temperature: float | None = Field(default=None, gt=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_new_tokens: int | None = Field(default=None, ge=1, le=65_536)
    probes: tuple[str, ...] = ("default",)
    unit: Literal["family", "canonical", "distinct"] | None = None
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

    @field_validator("task", "unit", "attribute", "device", "dtype", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("problems", mode="before")
    @classmethod
    def _count_or_file(cls, value: Any) -> Any:
        value = cls._path_as_text(value)
        if isinstance(value, str) and not value.strip().removeprefix("-").isdecimal():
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


def read_study(path: Path) -> Study:
    """Paths in the file are taken from the file's own folder."""

    def beside(name: Any) -> Any:
        return str(path.parent / name) if isinstance(name, str) and (path.parent / name).exists() else name

    study = Study.parse(read_toml(path), path)
    found = {key: beside(getattr(study, key)) for key in ("base", "format", "problems")}
    out = str(path.parent / Path(study.out).expanduser()) if study.out else None
    return study.model_copy(update=found | {"rl": tuple(map(beside, study.rl)), "out": out})
