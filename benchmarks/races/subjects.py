"""A pair as each library loads it, and one prompt of about 120 tokens."""

from functools import cache
from typing import Any

import transformers

import entrance_lens as el
from entrance_lens.hooks import make_prompt

BASE, RL = "base", "rl"
CHOSEN: dict[str, Any] = {
    BASE: "HuggingFaceTB/SmolLM2-135M",
    RL: "HuggingFaceTB/SmolLM2-135M-Instruct",
    "device": "cpu",
    "dtype": "float32",
}
"""The command line may change these before the first race."""
TASK = el.Countdown(el.load_format("direct"))
PROBLEM = el.Puzzle((30, 20, 7, 3), 46)


def device() -> str:
    return CHOSEN["device"]


def is_float32() -> bool:
    return CHOSEN["dtype"] == "float32"


@cache
def ours(name: str) -> Any:
    return el.load_checkpoint(CHOSEN[name], device=device(), dtype=CHOSEN["dtype"])


def prompt() -> Any:
    return make_prompt(TASK, PROBLEM, ours(RL))


def _load(name: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(CHOSEN[name], dtype=CHOSEN["dtype"])
    return model.to(device()).requires_grad_(False)


plain = cache(_load)


@cache
def bridge(name: str) -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    tokenizer = transformers.AutoTokenizer.from_pretrained(CHOSEN[name])
    return TransformerBridge.boot_transformers(CHOSEN[name], hf_model=_load(name), tokenizer=tokenizer, device=device())


@cache
def envoy(name: str) -> Any:
    import nnsight

    tokenizer = transformers.AutoTokenizer.from_pretrained(CHOSEN[name])
    return nnsight.TransformersModel(_load(name), task="text-generation", tokenizer=tokenizer)
