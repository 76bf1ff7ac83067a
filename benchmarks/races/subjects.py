"""The SmolLM2-135M pair in float32, as each library loads it, and one prompt of about 120 tokens."""

from functools import cache
from typing import Any

import torch
import transformers

import entrance_lens as el
from entrance_lens.hooks import make_prompt

BASE, RL = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = el.Countdown(el.load_format("direct"))
PROBLEM = el.Puzzle((30, 20, 7, 3), 46)


@cache
def ours(name: str) -> Any:
    return el.load_checkpoint(name, device="cpu", dtype="float32")


def prompt() -> Any:
    return make_prompt(TASK, PROBLEM, ours(RL))


def _load(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


plain = cache(_load)


@cache
def bridge(name: str) -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return TransformerBridge.boot_transformers(name, hf_model=_load(name), tokenizer=tokenizer, device="cpu")


@cache
def envoy(name: str) -> Any:
    import nnsight

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return nnsight.TransformersModel(_load(name), task="text-generation", tokenizer=tokenizer)
