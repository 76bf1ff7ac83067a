"""Sampling at temperature 0.7 and top-p 0.9. No token ends a sample early, so all contenders write as much."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from entrance_lens.hooks import ActivationPatch, ForcedPrefix, Role, Sampling, Site, Tree, sample, score
from entrance_lens.models.codec import Codec
from entrance_lens.tasks.roles import WholeText
from races import subjects
from races.subjects import BASE, RL
from races.track import Result, Run, race

SAMPLES, TOKENS, PATCHED_BLOCK = 64, 24, 20
SAMPLING = Sampling(temperature=0.7, top_p=0.9, max_new_tokens=TOKENS)
SETTINGS = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "max_new_tokens": TOKENS}
GENERATE = SETTINGS | {"top_k": 0, "eos_token_id": None, "pad_token_id": 0}
LONG_LENGTHS = np.linspace(32, 512, SAMPLES).astype(int)
BATCHING = {"page_size": 32, "num_blocks": 1024, "max_batch_tokens": 256}


def endless():
    """The entrance is taken to be the first token alone, which lets a peer's hook act once, on the prompt."""
    codec = Codec(subjects.ours(RL).codec.tokenizer)
    codec.end_ids = ()
    role = lambda text: Role.OTHER if text else Role.FIRST_OPERAND  # noqa: E731
    prompt = dataclasses.replace(subjects.prompt(), stop="", codec=codec, reading=WholeText(role))
    torch.manual_seed(0)
    return prompt, torch.tensor([prompt.ids], device=subjects.device())


def _engine(prompt, edits=()):
    def work(seed):
        return [one.ids for one in sample(subjects.ours(RL), [prompt], SAMPLES, SAMPLING, seed=seed, edits=edits)[0]]

    return race("entrance-lens", work, 3)


def _same_distribution(prompt, runs, sampling=SAMPLING, edits=()) -> str:
    """The random numbers differ. So each token must be one that the engine could draw, with the expected surprise."""
    worst = 0.0
    for run in runs:
        (scored,) = score(subjects.ours(RL), [Tree(prompt, run.outputs[0])], sampling, edits=edits)
        excess = (-scored.token_logprobs - scored.entropies)[scored.tree.written]
        inside = excess[excess.isfinite()]  # Rounding can move a token across the edge of top-p.
        worst = max(worst, abs(float(inside.mean() / inside.std())) * len(inside) ** 0.5)
        if len(excess) - len(inside) > (1 if subjects.is_float32() else 0.02 * len(excess)) or not worst < 4:
            raise SystemExit(f"{run.name} draws from another distribution: z = {worst:.1f}.")
    return f"the tokens lie inside the engine's top-p, and their surprise is its entropy (|z| up to {worst:.1f})"


@torch.no_grad()
def short() -> dict[str, Result]:
    (prompt, ids), model = endless(), subjects.plain(RL)

    def generate(_):
        return model.generate(ids, num_return_sequences=SAMPLES, **GENERATE)[:, ids.shape[1] :].tolist()

    runs = [_engine(prompt), race("generate", generate, 2)]
    return {"sampling": Result(runs[0], runs[1:], _same_distribution(prompt, runs))}


@torch.no_grad()
def patched() -> dict[str, Result]:
    (prompt, ids), name = endless(), f"blocks.{PATCHED_BLOCK}.hook_resid_post"
    edits = [ActivationPatch(subjects.ours(BASE), [Site("residual", PATCHED_BLOCK)], [Role.FIRST_OPERAND])]
    bridges, envoys = ([load(name) for name in (BASE, RL)] for load in (subjects.bridge, subjects.envoy))

    def lens(_):
        value = bridges[0].run_with_cache(ids, names_filter=name, stop_at_layer=PATCHED_BLOCK + 1)[1][name][0, -1]

        def patch(activation, hook):
            if activation.shape[1] > 1:
                activation[:, -1] = value

        with bridges[1].hooks(fwd_hooks=[(name, patch)]):
            drawn = bridges[1].generate(ids.expand(SAMPLES, -1), **SETTINGS, stop_at_eos=False, verbose=False)
        return drawn[:, ids.shape[1] :].tolist()

    def nnsight(_):
        with envoys[0].trace(ids) as tracer:
            value = envoys[0].model.layers[PATCHED_BLOCK].output[0, -1].save()
            tracer.stop()
        with envoys[1].generate(ids, num_return_sequences=SAMPLES, **GENERATE) as tracer:
            envoys[1].model.layers[PATCHED_BLOCK].output[:, -1] = value
            drawn = tracer.result.save()
        return drawn[:, ids.shape[1] :].tolist()

    runs = [_engine(prompt, edits), race("TransformerLens", lens, 1), race("nnsight", nnsight, 1)]
    return {"patched_sampling": Result(runs[0], runs[1:], _same_distribution(prompt, runs, edits=edits))}


@torch.no_grad()
def long() -> dict[str, Result]:
    """Rows of 32 to 512 tokens. The engine draws at every step, and is then made to take the peer's token."""
    (prompt, ids), model, limits = endless(), subjects.plain(RL), torch.tensor(LONG_LENGTHS)
    limits = limits.to(ids.device)
    sampling, end = SAMPLING.model_copy(update={"max_new_tokens": 512}), len(prompt.codec.tokenizer) - 1
    prompt.codec.end_ids = (end,)

    def generate(_):
        ended = [lambda written, _: written.shape[1] - ids.shape[1] >= limits]
        settings = GENERATE | {"max_new_tokens": 512, "stopping_criteria": ended, "num_return_sequences": len(limits)}
        drawn = model.generate(ids, **settings)[:, ids.shape[1] :].tolist()
        return [tuple(row[:limit]) for row, limit in zip(drawn, LONG_LENGTHS, strict=True)]

    def continuous_batching(_):
        settings = transformers.GenerationConfig(**GENERATE | {"max_new_tokens": 512, "eos_token_id": -1})
        with model.continuous_batching_context_manager(
            settings, continuous_batching_config=transformers.ContinuousBatchingConfig(**BATCHING)
        ) as manager:
            for limit in LONG_LENGTHS.tolist():
                manager.add_request(list(prompt.ids), max_new_tokens=limit)
            return [tuple(manager.get_result().generated_tokens) for _ in LONG_LENGTHS]

    peer, batching = race("generate", generate, 1), race("continuous batching", continuous_batching, 1)
    if sorted(map(len, batching.outputs[0])) != LONG_LENGTHS.tolist():
        raise SystemExit("Continuous batching wrote rows of other lengths.")
    forced = ForcedPrefix([(*row[:-1], end) for row in peer.outputs[0]])
    ours = race(
        "entrance-lens", lambda _: sample(subjects.ours(RL), [prompt] * len(limits), 1, sampling, edits=[forced]), 1
    )
    if [len(one.ids) for (one,) in ours.outputs[0]] != LONG_LENGTHS.tolist():
        raise SystemExit("The engine wrote rows of other lengths.")
    results = {"long_sampling": Result(ours, [peer, batching], _same_distribution(prompt, [peer], sampling))}
    if python := subjects.CHOSEN.get("vllm"):
        served = _vllm(python, prompt)
        results["long_sampling_vllm"] = Result(ours, [served], _same_distribution(prompt, [served], sampling))
    return results


def _vllm(python: str, prompt) -> Run:
    """It has a process of its own, so its memory and products are not counted."""
    job = {
        "model": subjects.CHOSEN[RL],
        "dtype": subjects.CHOSEN["dtype"],
        "prompt": prompt.ids,
        "lengths": LONG_LENGTHS.tolist(),
        "sampling": SAMPLING.model_dump(include={"temperature", "top_p"}),
    }
    settings = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    settings |= {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    with tempfile.NamedTemporaryFile() as reply:
        command = [python, "-P", Path(__file__).with_name("vllm_peer.py"), json.dumps(job), reply.name]
        subprocess.run(command, env=os.environ | settings, check=True, stdout=sys.stderr)
        found = json.load(reply)
    return Run("vLLM", [found["seconds"]], 0, 0, [list(map(tuple, found["drawn"]))])
