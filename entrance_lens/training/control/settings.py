"""The settings of `train sharpen`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from entrance_lens.settings import Settings
from entrance_lens.training.stage_settings import Word

RECORD = "sharpening.json"
"""Beside the weights: these settings, and how closely the result matches."""


class Sharpening(Settings):
    base: str = Field(min_length=1)
    like: str = Field(min_length=1)
    """The RL checkpoint, whose narrowness is matched."""
    match: Annotated[Literal["coverage", "entropy"] | None, Word] = None
    """By default coverage, if the task lists its solutions. Entropy is the mean over sampled tokens."""
    unit: Annotated[Literal["distinct", "family", "canonical"] | None, Word] = None
    """Of the coverage that is matched. By default, as in a study."""
    task: str | None = None
    format: str | None = None
    problems: str | None = None
    """By default, the generator's training split."""
    samples: int | None = Field(default=None, ge=2, le=10_000)
    """The n of the coverage@n that is matched. By default, as in a study."""
    max_new_tokens: int | None = Field(default=None, ge=1, le=65_536)
    lora: PositiveInt | None = None
    """The adapter's rank. By default a tiny model is trained whole, and any other gets an adapter."""
    steps: PositiveInt = 640
    """Training stops here if it has not matched RL by then."""
    seed: int = Field(default=0, ge=0, lt=2**31)
