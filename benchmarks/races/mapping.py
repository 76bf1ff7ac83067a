"""The organism's layer-by-position map of lost coverage, against sampling each cell with `generate`."""

from collections import Counter

import numpy as np
import torch
import transformers

import entrance_lens as el
from entrance_lens.analysis.groups import layers_of
from entrance_lens.hooks import ROLES, Role
from entrance_lens.measuring import metrics
from entrance_lens.measuring.cases import Case
from entrance_lens.probes.layer_map.integration import attribute
from entrance_lens.probes.layer_map.sweeps import Cell, swap_cells
from entrance_lens.stats.estimators import found_within
from entrance_lens.tasks.countdown.puzzles import held_out
from races import subjects
from races.track import Result, race

PROBLEMS, SAMPLES, N, TIMED_CELLS = 4, 320, 64, 4


def attribution() -> dict[str, Result]:
    base, rl = (el.load_checkpoint(f"organism:{name}", device=subjects.device()) for name in ("base", "rl"))
    task, metric = el.Countdown(el.load_format("steps")), metrics.coverage("family", N)
    cases, sampling = [Case(task, problem, rl.codec) for problem in held_out(task, PROBLEMS, 0)], task.format.sampling
    ours = race("entrance-lens", lambda _: attribute(base, rl, cases, metric, sampling)["attribution"], 3)

    table = ours.outputs[0]
    table["layer"] = layers_of(table)
    mapped = table.pivot_table("value", ["layer", "role"], "problem", "sum", sort=False)
    mapped = mapped[(mapped != 0).any(axis=1)]
    largest = mapped.mean(axis=1).abs().nlargest(len(mapped)).index
    cells = [Cell(layer, Role(role)) for layer, role in largest if layer.isdigit() and role != "prompt"][:TIMED_CELLS]
    exact = (
        swap_cells(base, rl, cases, cells, metric, sampling)["cell_swaps"]["effect"].to_numpy().reshape(PROBLEMS, -1).T
    )

    torch.manual_seed(0)
    model, donor = (
        transformers.AutoModelForCausalLM.from_pretrained(c.model.name_or_path).to(subjects.device())
        for c in (rl, base)
    )
    rounds = [None, *cells]
    peer = race(
        f"generate, {SAMPLES} samples a cell",
        lambda number: np.array([_sampled(model, donor, case, rounds[number]) for case in cases]),
        len(rounds),
        scale=len(mapped) + 1,
    )
    errors = (
        np.abs(found - exact).mean()
        for found in (
            mapped.loc[[(c.layer, c.role) for c in cells]].to_numpy(),
            np.array(peer.outputs[1:]) - peer.outputs[0],
        )
    )
    check = "against exact swaps, the map is off by {:.3f} and sampling by {:.3f}".format(*errors)
    size = (
        f" a problem, in the {len(cells)} largest of {len(mapped)} cells, whose mean size is {np.abs(exact).mean():.3f}"
    )
    return {"attribution": Result(ours, [peer], check + size)}


@torch.no_grad()
def _sampled(model, donor, case, cell) -> float:
    """The donor's block runs beside the model's, with a cache of its own, and takes over at the cell's steps."""
    roles, cache, steps = case.solution_tree.step_roles[0].tolist(), transformers.DynamicCache(), []

    def swap(_, inputs, keywords, output):
        theirs = donor.model.layers[int(cell.layer)](*inputs, **keywords | {"past_key_values": cache})
        if roles[len(steps) : len(steps) + 1] == [ROLES.index(cell.role)]:
            output[:, -1] = theirs[:, -1]
        steps.append(None)

    hook = cell and model.model.layers[int(cell.layer)].register_forward_hook(swap, with_kwargs=True)
    ids = torch.tensor([case.prompt.ids], device=model.device)
    drawn = model.generate(ids, do_sample=True, top_k=0, max_new_tokens=32, num_return_sequences=SAMPLES)
    if hook:
        hook.remove()
    texts = map(case.prompt.codec.decode, drawn[:, ids.shape[1] :].tolist())
    found = Counter(case.task.judge(case.problem, text).family for text in texts)
    return found_within([found[family] for family in case.units["family"].labels], SAMPLES, N)[:, -1].mean()
