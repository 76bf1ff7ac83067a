"""Tokens a second at real models' sizes, with random weights of Qwen2.5's shapes in bfloat16.

python benchmarks/gpu_table.py [--tokenizer NAME]

Without a GPU it goes through the same rows at a toy size, which shows only that they run. Each row's work is first done
once in short, untimed, so that compiling is not counted.
"""

import argparse
import copy
import dataclasses
import gc
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from random_pair import random_model

import entrance_lens as el
from entrance_lens import hooks
from entrance_lens.engine.slopes import PointOnPath, Written
from entrance_lens.engine.tree import Passage

ON_GPU = torch.cuda.is_available()
SHRINK = 1 if ON_GPU else 32
PROMPTS, SAMPLES = 4, 64 // SHRINK
WARM_UP_TOKENS = 64 // SHRINK


def timed(name: str, tokens: int, work: Callable[[], Any]) -> float:
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    work()
    if ON_GPU:
        torch.cuda.synchronize()
    rate = tokens / (time.perf_counter() - start)
    peak = f", {torch.cuda.max_memory_allocated() / 1e9:.0f} GB" if ON_GPU else ""
    print(f"{name:<56}{rate:10,.0f} tokens a second{peak}", flush=True)
    return rate


class Pair:
    def __init__(self, shape: str, tokenizer: Any) -> None:
        self.shape = shape.upper()
        base = random_model(shape if ON_GPU else "toy")
        rl = copy.deepcopy(base)
        for weight in rl.parameters():
            weight.data.mul_(1.02)
        self.base, self.rl = (el.load_checkpoint(one, tokenizer=tokenizer, dtype="bfloat16") for one in (base, rl))
        self.rl.codec.end_ids = ()
        prompt = hooks.as_prompt("Think step by step, and put the answer in a box. " * 10, self.rl)
        self.prompts = [dataclasses.replace(prompt, key=str(number)) for number in range(PROMPTS)]
        self.vocabulary = len(tokenizer)

    def sampling(self, tokens: int, edits: Sequence[Any] = (), note: str = "") -> float:
        def draw(length: int) -> None:
            sampling = hooks.Sampling(temperature=0.7, max_new_tokens=length)
            hooks.sample(self.rl, self.prompts, SAMPLES, sampling, edits=edits)

        draw(WARM_UP_TOKENS)
        name = f"{self.shape}, {PROMPTS * SAMPLES} samples of {tokens // SHRINK:,} tokens{note}"
        return timed(name, PROMPTS * SAMPLES * (tokens // SHRINK), lambda: draw(tokens // SHRINK))

    def blends(self, tokens: int) -> None:
        plain = self.sampling(tokens)
        blocks = self.rl.network.blocks
        windows = {"a third": hooks.branches(range(blocks - blocks // 3, blocks)), "all": list(self.rl.network.units)}
        for name, sites in windows.items():
            rate = self.sampling(tokens, [hooks.WeightBlend(self.base, sites, 0.5)], f", {name} blended")
            print(f"  {rate / plain:.0%} of the plain model's")

    def traces(self, count: int, tokens: int) -> list[tuple[int, ...]]:
        return list(map(tuple, np.random.default_rng(0).integers(self.vocabulary, size=(count, tokens)).tolist()))

    @torch.no_grad()
    def scoring(self, count: int, tokens: int) -> None:
        traces = self.traces(count, tokens // SHRINK)
        trees = [hooks.Tree(self.prompts[0], [Passage(ids, (hooks.Role.OTHER,) * len(ids))]) for ids in traces]
        plain = self.rl.model
        plain.set_attn_implementation("sdpa")
        ways = {
            "": lambda: hooks.score(self.rl, trees, hooks.Sampling(max_new_tokens=tokens)),
            ", by transformers": lambda: [
                plain(torch.tensor([ids], device=plain.device), use_cache=False).logits.shape for ids in traces
            ],
        }
        for way, work in ways.items():
            work()
            timed(f"{self.shape}, scoring {count} of {len(traces[0]):,} tokens{way}", sum(map(len, traces)), work)

    def backward(self, count: int, tokens: int) -> None:
        samples = [Written(self.prompts[0], ids) for ids in self.traces(count, tokens // SHRINK)]
        point = PointOnPath(self.rl, self.base, 0.5)
        point.slopes_of_samples(samples[:1], hooks.Sampling())
        name = f"{self.shape}, the map's backward pass"
        timed(name, count * (tokens // SHRINK), lambda: point.slopes_of_samples(samples, hooks.Sampling()))


def rows_of(pair: Pair) -> None:
    if pair.shape == "1.5B":
        pair.sampling(2000)
    elif pair.shape == "7B":
        pair.blends(1000)
        pair.scoring(10, 3200)
        pair.scoring(1, 32_000)
        pair.backward(32, 2000)
    else:
        pair.blends(128)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    loaded = transformers.AutoTokenizer.from_pretrained(parser.parse_args().tokenizer)
    for size in ("1.5b", "7b", "14b"):
        rows_of(Pair(size, loaded))
        gc.collect()
        torch.cuda.empty_cache()
