"""The settings of a recipe's stages."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from entrance_lens.settings import Settings

Word = BeforeValidator(lambda value: value.strip().lower().replace("_", "-") if isinstance(value, str) else value)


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
