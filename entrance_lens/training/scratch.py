"""An untrained tiny model, and its tokenizer with one token for each word and each number."""

from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from entrance_lens.errors import InputError
from entrance_lens.tasks.expression import OPERATORS
from entrance_lens.tasks.format import Format
from entrance_lens.training.recipe import Shape


def word_tokenizer(format: Format) -> Any:
    if format.style != "steps" or not format.whole_intermediates:
        raise InputError(f"A model from scratch needs a step-trace format, and '{format.name}' is not one.")
    ranges = (format.whole_intermediates, format.problems.numbers, format.problems.targets)
    numbers = sorted({number for low, high in ranges for number in range(low, high + 1)})
    frame = f"{format.prompt.replace('{numbers}', '').replace('{target}', '')} {format.number_separator}"
    words = ["<pad>", "<eos>", "<unk>", *frame.split(), *OPERATORS, "=", format.step_separator.strip()]
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys([*words, *map(str, numbers)]))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
    )


def new_model(shape: Shape, tokenizer: Any, format: Format) -> Any:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.blocks,
        num_attention_heads=shape.heads,
        max_position_embeddings=4 * format.sampling.max_new_tokens,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        entrance_lens_format=format.name,
    )
    return LlamaForCausalLM(config)
