"""A recipe: what to start from, and up to four stages that train it. The built-in ones are TOML files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, StrictStr, model_validator

from entrance_lens.settings import Settings, extended, find_toml, merged
from entrance_lens.tasks.files.columns import ColumnNames
from entrance_lens.tasks.files.problem_files import ProblemFile

Word = BeforeValidator(lambda value: value.strip().lower().replace("_", "-") if isinstance(value, str) else value)
BUILT_IN = Path(__file__).parent / "recipes"
FORMAT_VERSION = 1
MAX_PROBLEMS = 1_000_000
RECORD = "sharpening.json"
"""Beside the weights: these settings, and how closely the result matches."""


class Stage(Settings):
    steps: PositiveInt
    """Updates of the weights."""
    learning_rate: PositiveFloat
    save_at: tuple[PositiveInt, ...] = ()
    """Steps to keep besides the last."""
    rollouts: int = Field(default=8, ge=2)
    """Samples a problem, where the stage draws any."""
    micro_batches: PositiveInt = 1
    """Each batch is computed in this many parts, which saves memory."""

    @property
    def size(self) -> int:
        """Completions in one update."""
        raise NotImplementedError

    @property
    def updates_a_batch(self) -> int:
        return 1

    def completions(self, steps: Any) -> Any:
        """How many the stage has sampled or been shown after so many steps, which may be a series."""
        return -(-steps // self.updates_a_batch) * self.size

    @property
    def budget(self) -> int:
        return self.completions(self.steps)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if max(self.save_at, default=0) >= self.steps:
            raise ValueError("Every step in save_at must come before the last step")
        if getattr(self, "batch", self.size) % self.micro_batches:
            raise ValueError("The batch must be a multiple of micro_batches")
        return self


class Sft(Stage):
    """Supervised training on listed solutions, or on a teacher's correct samples."""

    batch: PositiveInt
    decay_share: float = Field(default=0.0, ge=0, le=1)
    """The last part of the steps, over which the learning rate falls linearly to zero."""
    solutions: PositiveInt | None = None
    """How many of each problem's solutions are ever shown. By default, all."""

    @property
    def size(self) -> int:
        return self.batch


class Dpo(Stage):
    """DPO on pairs of the model's own samples, one correct and one wrong."""

    batch: PositiveInt
    beta: PositiveFloat = 0.1

    @property
    def size(self) -> int:
        return 2 * self.batch


class Rl(Stage):
    """Policy gradients on sampled groups. The defaults are plain GRPO on the verifier's reward."""

    prompts: PositiveInt
    reuse: PositiveInt = 1
    """Updates on each sampled batch. With one, the ratio is always 1 and nothing is clipped."""
    loss: Annotated[Literal["grpo", "ppo", "clip-cov", "kl-cov", "gppo"], Word] = "grpo"
    clip: tuple[Annotated[float, Field(gt=0, le=1)], Annotated[float, Field(ge=1)]] = (0.8, 1.2)
    reward: Annotated[Literal["verifier", "calibration", "majority", "belief-shift", "shuffled"], Word] = "verifier"
    off_policy: Annotated[Literal["demonstration", "critique"] | None, Word] = None
    """What takes the place of one rollout in each group."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of the divergence from the model that the stage starts with."""
    kl_at: Annotated[Literal["all", "entrance", "later-choice", "rehearsal", "rehearsal-js"], Word] = "all"

    @property
    def size(self) -> int:
        return self.prompts * self.rollouts

    @property
    def updates_a_batch(self) -> int:
        return self.reuse

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if self.steps % self.reuse:
            raise ValueError("The steps must be a multiple of reuse")
        if self.reuse == 1 and (self.loss in ("kl-cov", "gppo") or self.clip != (0.8, 1.2)):
            raise ValueError("With one update a batch the ratio is 1, and this is plain GRPO; set reuse to 2 or more")
        if self.kl_at != "all" and not self.kl:
            raise ValueError("kl_at needs a kl above 0")
        return self


class Shape(Settings):
    blocks: PositiveInt
    width: PositiveInt
    mlp_width: PositiveInt
    heads: PositiveInt

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("The width must be a multiple of twice the number of heads")
        return self


class Lora(Settings):
    """On every linear layer of the blocks."""

    rank: PositiveInt = 8
    alpha: PositiveFloat | None = None
    """Twice the rank by default."""


class Members(Settings):
    """Adapters that split the problems and the steps between them."""

    members: int = Field(ge=1, le=256)
    shards: str = "random"
    """Or the field to group problems by."""
    controls: bool = True
    """Also train one adapter on the whole budget, and keep it at a member's step count."""


class Recipe(Settings):
    format_version: int = Field(default=FORMAT_VERSION, le=FORMAT_VERSION)
    base: str | None = None
    model: Shape | None = None
    """In place of a base: a tiny Llama, whose SFT stage makes the base."""
    task: str | None = None
    format: str | None = None
    problems: StrictStr | ProblemFile | None = None
    """By default, the generator's training split."""
    limit: int | None = Field(default=None, ge=1, le=MAX_PROBLEMS)
    columns: ColumnNames = Field(default_factory=dict)
    teacher: str | None = None
    """Its correct samples are the demonstrations, in place of listed solutions."""
    max_new_tokens: int | None = Field(default=None, ge=1, le=65_536)
    seed: int = Field(default=0, ge=0, lt=2**31)
    dtype: Annotated[Literal["float32", "bfloat16"], Word] = "float32"
    lora: Lora | None = None
    thicket: Members | None = None
    warmup: Sft | None = None
    """Teaches the base to state a confidence and to read a critique, and saves the result as the new base."""
    sft: Sft | None = None
    dpo: Dpo | None = None
    rl: Rl | None = None

    @property
    def stages(self) -> dict[str, Stage]:
        """In the order in which they run."""
        return {name: stage for name in ("warmup", "sft", "dpo", "rl") if (stage := getattr(self, name))}

    @property
    def preparation(self) -> str | None:
        """The stage that makes the base, if one does."""
        return "sft" if self.model else "warmup" if self.warmup else None

    @property
    def budget(self) -> int:
        return sum(stage.budget for name, stage in self.stages.items() if name != self.preparation)

    @property
    def kept(self) -> dict[str, dict[int, str]]:
        """By stage and step, the name of each checkpoint that is saved. Steps count on from the base's."""
        kept = {}
        done = 0
        for name, stage in self.stages.items():
            if name == self.preparation:
                kept[name] = {stage.steps: "base"}
                continue
            kept[name] = {step: f"rl-{done + step}" for step in (*sorted(stage.save_at), stage.steps)}
            done += stage.steps
            if name == list(self.stages)[-1]:
                kept[name][stage.steps] = "rl"
        return kept

    @property
    def results(self) -> dict[int, str]:
        """By the steps since the base, the name of each checkpoint after it."""
        results = dict[int, str]()
        done = 0
        for name, kept in self.kept.items():
            if name != self.preparation:
                results |= {done + step: checkpoint for step, checkpoint in kept.items()}
                done += self.stages[name].steps
        return results

    @model_validator(mode="before")
    @classmethod
    def _grpo_is_rl(cls, values: Any) -> Any:
        """The recipe.json of the built-in organisms names the stage so."""
        if isinstance(values, Mapping) and "grpo" in values and "rl" not in values:
            return {"rl" if key == "grpo" else key: value for key, value in values.items()}
        return values

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if bool(self.base) == bool(self.model):
            raise ValueError("Give a base to start from, or a [model] to build, and not both")
        if not self.stages:
            raise ValueError("Give at least one stage: [sft], [dpo] or [rl]")
        if self.model and (not self.sft or not self.format or self.warmup):
            raise ValueError("A [model] from scratch needs a format and an [sft] stage, and takes no [warmup]")
        if self.thicket and not (self.lora and self.rl and len(self.stages) == 1):
            raise ValueError("A [thicket] needs a base, [lora] and an [rl] stage, and takes no other stage")
        if self.thicket and self.rl and self.rl.steps % (self.thicket.members * self.rl.reuse):
            raise ValueError("The steps must be a multiple of the members times reuse, so that the budgets are equal")
        if self.thicket and self.rl and any(step % self.thicket.members for step in self.rl.save_at):
            raise ValueError("A thicket's steps count all its members', so those in save_at must be multiples of them")
        return self


def load_recipe(name: str, seed: int | None = None, changes: Mapping[str, Any] = {}) -> Recipe:
    """A built-in recipe or a TOML file. A change of `steps` is for every stage but the warm-up, and drops saves."""
    values = recipe_values({"extends": name}, Path())
    changes = dict(changes) | ({} if seed is None else {"seed": seed})
    if (steps := changes.pop("steps", None)) is not None:
        for key in values.keys() & {"sft", "dpo", "rl", "grpo"}:
            if isinstance(stage := values[key], dict):
                values[key] = stage | {"steps": steps, "save_at": []}
    return Recipe.parse(merged(values, changes), name)


def recipe_values(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """On top of the recipe that `extends` names. Paths are taken from the folder of the file that gives them."""
    paths = ("base", "teacher", "format", "problems", "extends")
    return extended(values, folder, lambda name, _: find_toml(name, BUILT_IN, "recipe"), paths)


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
