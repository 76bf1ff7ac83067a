"""An untrained tiny model, its tokenizer, and the optimizer that trains it.

Muon on the block matrices and AdamW on the rest, as the one optimizer that a trainer takes.

`torch.optim.Muon` orthogonalises in bfloat16, which on a CPU without native support for it costs
several times the rest of a training step. This one stays in float32.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from entrance_lens.errors import InputError
from entrance_lens.models.codec import Codec
from entrance_lens.tasks.countdown.expression import OPERATORS
from entrance_lens.tasks.countdown.parser import Reason
from entrance_lens.tasks.format import BUILT_IN, Format
from entrance_lens.tasks.task import Enumerable, Problem, Task
from entrance_lens.training.demonstrations import CONFIDENCES, PHRASES
from entrance_lens.training.recipe import Shape

PROMPT_ROOM = 4096
"""For a task of the user's own, whose prompts may be far longer than its solutions."""
PIECE = r" ?(?:</?[a-z]+>|[A-Za-z]+|\S)|\s"
"""A tag, a word or one other character, with the space before it."""
MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ADAM_UPDATE_RMS = 0.2


def new_tokenizer(task: Enumerable, problems: Iterable[Problem]) -> Any:
    """A step trace gets one token a number, and free reasoning one token a digit.

    Listed solutions get one token for each word of these problems and their solutions.
    """
    format = task.format
    if format.style != "listed" and (format.style == "expression" or not format.whole_intermediates):
        raise InputError(
            f"A model from scratch needs a format of steps or free reasoning with whole_intermediates, "
            f"and '{format.name}' is not one."
        )
    if format.style == "listed":
        frame = _without_slots(" ".join([format.prompt, format.prefill, *format.stops]))
        texts = (text for problem in problems for text in (*task.slots(problem).values(), *task.texts(problem)))
        words = sorted({word for text in (frame, *texts) for word in text.split()})
    elif format.finite and format.whole_intermediates:
        ranges = (format.whole_intermediates, format.problems.numbers, format.problems.targets)
        numbers = sorted({number for low, high in ranges for number in range(low, high + 1)})
        frame = _without_slots(f"{format.prompt} {format.number_separator}")
        words = [*frame.split(), *OPERATORS, "=", format.step_separator.strip(), *map(str, numbers)]
    else:
        frames = [format.prompt, format.plain_prompt, format.prefill, format.lead_in, format.number_separator]
        frames += [format.step_separator, *format.diversity_prompts, *PHRASES, "\n + - * / = (().,"]
        words = [piece for text in frames for piece in re.findall(PIECE, _without_slots(text)) if piece != " "]
        words += [f"{space}{digit}" for space in (" ", "") for digit in range(10)]
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(["<pad>", "<eos>", "<unk>", *words]))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    if format.finite:
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(PIECE), "isolated")
        tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
    )


def _without_slots(text: str) -> str:
    return re.sub(r"\{\w+\}", "", text)


def add_words(tokenizer: Any, model: Any, format: Format) -> None:
    """Give a tokenizer of whole words those that a confidence and a critique need. Other tokenizers have no need."""
    never_met = (Reason.GRADER_ERROR, Reason.OUT_OF_CONTEXT)
    critiques = (format.critique_of(reason, {}) for reason in Reason if reason not in never_met)
    text = " ".join([*format.stops, *CONFIDENCES, *map(_without_slots, critiques)])
    if unknown := [word for word in text.split() if tokenizer.unk_token_id in tokenizer(f" {word}")["input_ids"]]:
        tokenizer.add_tokens([AddedToken(word, single_word=True) for word in dict.fromkeys(unknown)])
    if (BUILT_IN / f"{format.name}.toml").is_file():
        model.config.entrance_lens_format = format.name


@torch.no_grad()
def grow_embeddings(model: Any, codec: Codec, format: Format) -> None:
    """New words start at random. The stop word starts as likely as the end of the text, whose place it takes."""
    if (known := model.config.vocab_size) < len(codec.tokenizer):
        model.resize_token_embeddings(len(codec.tokenizer), mean_resizing=False)
        inputs = model.get_input_embeddings().weight
        outputs = model.get_output_embeddings().weight
        inputs[known:].normal_(std=float(inputs[:known].std()))
        if (stop := codec.tokenizer.convert_tokens_to_ids(format.stops[0].strip())) >= known:
            outputs[stop] = outputs[codec.end_ids[0]]


def new_model(shape: Shape, tokenizer: Any, task: Task) -> Any:
    format = task.format
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.blocks,
        num_attention_heads=shape.heads,
        max_position_embeddings=4 * format.sampling.max_new_tokens + PROMPT_ROOM * (format.style == "listed"),
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        entrance_lens_format=format.name,
        entrance_lens_task=task.traits.name or "own",
    )
    return LlamaForCausalLM(config)


class MuonWithAdamW(torch.optim.AdamW):
    def __init__(self, model: Any, learning_rate: float) -> None:
        head = model.get_output_embeddings()
        matrices = [m.weight for m in model.modules() if isinstance(m, nn.Linear) and m is not head]
        rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
        super().__init__([{"params": rest}, {"params": matrices}], lr=learning_rate, weight_decay=0.0)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[1]
        for matrix in group["params"]:
            self.state[matrix].setdefault("step", torch.zeros(()))  # AdamW expects it in a state that it loads.
            velocity = self.state[matrix].setdefault("velocity", torch.zeros_like(matrix))
            velocity.lerp_(matrix.grad, 1 - MOMENTUM)
            update = orthogonalise(matrix.grad.lerp(velocity, MOMENTUM))
            matrix.sub_(update, alpha=group["lr"] * ADAM_UPDATE_RMS * max(matrix.shape) ** 0.5)
            matrix.grad = None  # AdamW passes over parameters that have no gradient.
        return super().step(closure)


def orthogonalise(matrix: Float[Tensor, "row column"]) -> Float[Tensor, "row column"]:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = NEWTON_SCHULZ
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
