"""The base's residual into RL, at each block and each of an entrance's four positions: its log-probability."""

import itertools
from dataclasses import replace

import numpy as np
import torch
import transformers

from entrance_lens import hooks
from entrance_lens.engine.tree import Passage
from entrance_lens.hooks import ENTRANCE, ActivationPatch, Role, Sampling, Site, Tree, make_prompt
from races import subjects
from races.subjects import BASE, RL
from races.track import Result, agree, race

ROLES = (*ENTRANCE, Role.OTHER)
"""A role of its own for each position."""
PARTS = 3
"""A pass a cell is slow, so it is timed once, in this many interleaved parts."""


@torch.no_grad()
def sweep() -> dict[str, Result]:
    base, rl, prompt = subjects.ours(BASE), subjects.ours(RL), subjects.prompt()
    (entrance,) = prompt.encode([" 30 +"])
    tree, blocks = Tree(prompt, [Passage(entrance, ROLES)]), range(rl.network.blocks)
    ids, root = torch.as_tensor(tree.ids, device=subjects.device())[None], tree.root
    cells = list(itertools.product(blocks, range(len(ROLES))))
    bridges, envoys = ([load(name) for name in (BASE, RL)] for load in (subjects.bridge, subjects.envoy))
    names = [f"blocks.{block}.hook_resid_post" for block in blocks]

    def metric(logits):
        return logits[:, -len(entrance) :].float().log_softmax(-1)[:, range(len(entrance)), entrance].sum(-1)

    def engine(trees):
        variants = [[ActivationPatch(base, [Site("residual", block)], [ROLES[place]])] for block, place in cells]
        return torch.cat([scores[0].logprobs for scores in hooks.sweep(rl, trees, Sampling(), variants)])

    def lens_donor(given, **cached):
        cache = bridges[0].run_with_cache(given, names_filter=names, **cached)[1]
        return [cache[name] for name in names]

    def lens_pass(given, patches, **cached):
        def hook(rows, places, values):
            return lambda activation, hook: activation.index_put((rows, places), values)

        placed = [(names[block], hook(*patch)) for block, patch in patches.items()]
        return metric(bridges[1].run_with_hooks(given, fwd_hooks=placed, **cached))

    def nnsight_donor(given, **cached):
        streams = []
        with envoys[0].trace(given, **cached):
            for block in blocks:
                streams.append(envoys[0].model.layers[block].output)
        return streams

    def nnsight_pass(given, patches, **cached):
        with envoys[1].trace(given, **cached):
            for block, (rows, places, values) in patches.items():
                envoys[1].model.layers[block].output[rows, places] = values
            logits = envoys[1].lm_head.output.save()
        return metric(logits)

    def a_pass_a_cell(donor, run):
        streams, first = donor(ids), ids.new_zeros(1)

        def part(number):
            own = ((block, first + root + place) for block, place in cells[number::PARTS])
            return torch.cat([run(ids, {block: (first, at, streams[block][0, at])}) for block, at in own])

        return part

    def tuned(donor, run):
        """The prompt is cached, and all cells are one batch."""

        def prefilled(name):
            cache = transformers.DynamicCache()
            subjects.plain(name)(ids[:, :root], past_key_values=cache, logits_to_keep=1)
            return cache

        def whole(_):
            mask, places = torch.ones_like(ids), torch.arange(len(ROLES), device=ids.device)
            streams, cache = donor(ids[:, root:], past_key_values=prefilled(BASE), attention_mask=mask), prefilled(RL)
            cache.batch_repeat_interleave(len(cells))
            patches = {block: (block * len(ROLES) + places, places, streams[block][0]) for block in blocks}
            rows = (len(cells), -1)
            return run(ids[:, root:].expand(rows), patches, past_key_values=cache, attention_mask=mask.expand(rows))

        return whole

    libraries = {"TransformerLens": (lens_donor, lens_pass), "nnsight": (nnsight_donor, nnsight_pass)}
    subjects.plain(BASE), subjects.plain(RL)
    ours = race("entrance-lens", lambda _: engine([tree]), 5)
    others = [
        make_prompt(subjects.TASK, replace(subjects.PROBLEM, numbers=(30, 20, n, 3)), rl) for n in range(1, 9) if n != 7
    ]
    eight = [tree, *(Tree(other, [Passage(entrance, ROLES)]) for other in others)]
    together = race("entrance-lens, 8 problems a call", lambda _: engine(eight), 2, 1 / len(eight))
    quick = [race(f"{name}, cached and batched", tuned(*way), 3) for name, way in libraries.items()]
    slow = [race(f"{name}, a pass a cell", a_pass_a_cell(*way), PARTS, PARTS) for name, way in libraries.items()]
    turns = torch.cat([torch.arange(len(cells))[number::PARTS] for number in range(PARTS)])
    in_order = [torch.cat(run.outputs).cpu()[turns.argsort()] for run in slow]
    size = f"; {len(prompt.ids)} prompt tokens, and cells that span {np.ptp(ours.outputs[0].numpy()):.2f}"
    return {
        "patch_sweep": Result(ours, slow, agree(ours.outputs[0], *in_order) + size),
        "patch_sweep_of_8": Result(together, slow, agree(together.outputs[0], *in_order)),
        "patch_sweep_tuned": Result(ours, quick, agree(ours.outputs[0], *(run.outputs[0] for run in quick))),
    }
