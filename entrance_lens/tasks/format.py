"""Formats: how a problem is put to a model and how a solution is written. The built-in ones are TOML files."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from entrance_lens.settings import Settings, find_toml, read_toml
from entrance_lens.tasks.solver import MAX_NUMBERS

BUILT_IN = Path(__file__).parent / "formats"


class Sampling(Settings):
    """How completions are drawn. A checkpoint's own generation config is never read for these."""

    temperature: float = Field(default=1.0, gt=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    max_new_tokens: int = Field(default=256, ge=1, le=65_536)


class ProblemSpace(Settings):
    """What the generator draws from. Ranges include both ends."""

    sizes: tuple[Annotated[int, Field(ge=2, le=MAX_NUMBERS)], ...] = Field(default=(3, 4), min_length=1)
    numbers: tuple[int, int] = (1, 99)
    targets: tuple[int, int] = (10, 100)
    ascending: bool = False

    @model_validator(mode="after")
    def _ranges_are_ordered(self) -> Self:
        if not (0 <= self.numbers[0] <= self.numbers[1] and self.targets[0] <= self.targets[1]):
            raise ValueError("A range is [low, high], and numbers cannot be negative")
        return self


class Format(Settings):
    name: str
    style: Literal["steps", "expression", "free"]
    """Steps of `a op b = c`, one expression, or free reasoning that ends in an answer."""
    prompt: str
    """With `{numbers}` and `{target}` to be filled in."""
    number_separator: str = ", "
    chat: bool = False
    """Send the prompt as a user message, if the RL checkpoint has a chat template."""
    prefill: str = ""
    """The start of the model's turn, given in every sample."""
    plain_prompt: str = "{prompt}"
    """What wraps the prompt where no chat template does."""
    lead_in: str = ""
    """Free reasoning only: the words after which the entrance is measured."""
    step_separator: str = Field(default=" ;", pattern=r"^\s*[^\s\w+*/=()-]+$")
    stop: str = ""
    """Text that ends a completion. End-of-sequence tokens always do."""
    whole_intermediates: tuple[int, int] | None = None
    """If set, the format can write only solutions whose intermediates are whole and in this range."""
    diversity_prompts: tuple[str, ...] = ()
    """Instructions that ask for varied solutions. Each is tried in front of the prompt."""
    problems: ProblemSpace = ProblemSpace()
    sampling: Sampling = Sampling()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if "{numbers}" not in self.prompt or "{target}" not in self.prompt:
            raise ValueError("The prompt needs both {numbers} and {target}")
        if bool(self.lead_in) != (self.style == "free"):
            raise ValueError("The style 'free' needs a lead_in, and the other styles take a prefill instead")
        if self.style == "steps" and (self.whole_intermediates or (-1,))[0] < 0:
            raise ValueError("The style 'steps' needs whole_intermediates, starting at 0 or above")
        return self

    @property
    def opening(self) -> Literal["trace", "answer"]:
        """Which opening defines the families: the one that the model writes first, and that can be forced."""
        return "answer" if self.style == "expression" else "trace"

    @property
    def finite(self) -> bool:
        """Whether the correct completions can be listed, so that their probability is an exact sum."""
        return self.style != "free"


def load_format(name: str) -> Format:
    """A built-in format, or a TOML file. `extends = "think"` in a file starts from a built-in one."""
    path = find_toml(name, BUILT_IN, "format")
    values = read_toml(path)
    if "extends" in values:
        parent = read_toml(find_toml(str(values.pop("extends")), BUILT_IN, "format"))
        for key, inherited in parent.items():
            own = values.setdefault(key, inherited)
            if isinstance(own, dict) and isinstance(inherited, dict):
                values[key] = inherited | own
    return Format.parse({"name": path.stem} | values, path)
