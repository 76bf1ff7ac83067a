"""Linear probes, called readers here, that predict the entrance's next token from the residual stream.

A *choice* is a position of the entrance at which several tokens can follow. A reader is a softmax regression over those
tokens, fitted to one checkpoint's probabilities on the selection problems. Three are fitted at each layer: the base's
choice from its own stream, RL's from its own, and the base's from RL's. The first is also applied to RL's stream
unchanged. The control reads no stream, and knows only how often each token is chosen.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from entrance_lens.analysis.attempts import GIVEN_UP, TAKEN
from entrance_lens.hooks import ENTRANCE, Record, score
from entrance_lens.measuring.batch import Batch
from entrance_lens.measuring.cases import Case, Tables, uncapped, without_top_p
from entrance_lens.models.sites import stream_after
from entrance_lens.probes.internals import internal_results
from entrance_lens.runs.manifest import BASE, RL

FITTED = ((BASE, BASE), (RL, RL), (RL, BASE))
"""Whose stream is read, and whose choice is predicted."""
MOST_LAYERS, MOST_TOKENS = 12, 64
PENALTIES = (1.0, 0.1, 0.01, 0.001)
"""The one is taken that predicts a third of the selection problems best from the others."""
NO_STREAM = -1


@dataclass(frozen=True)
class Choices:
    """One problem's."""

    streams: dict[str, Float[Tensor, "layer choice d_model"]]
    chances: dict[str, Float[Tensor, "choice option"]]
    """Given that one of the options is written. Padding has 0."""
    options: Tensor
    """[choice, option]: token ids, and -1 for padding."""
    weights: Float[Tensor, " choice"]
    """How likely the two checkpoints are to come there. They sum to 1."""


def layers_read(blocks: int) -> list[int]:
    """As numbers of blocks passed."""
    return np.unique(np.linspace(0, blocks, MOST_LAYERS).round().astype(int)).tolist()


def choices_of(batch: Batch, case: Case) -> Choices | None:
    """Both checkpoints' streams and probabilities wherever this problem's entrance branches. None if it never does."""
    tree = case.entrance_tree
    sites = [stream_after(layer - 1) for layer in layers_read(batch.rl.network.blocks)]
    sampling = uncapped([tree], without_top_p(batch.sampling))
    record = Record(sites, ENTRANCE)
    scores = {label: score(batch.load(label), [tree], sampling, record=record)[0] for label in (BASE, RL)}
    recorded = scores[BASE].recorded_nodes.tolist()
    places = dict[int, dict[int, tuple[int, int]]]()
    for row, step in np.argwhere(tree.written & np.isin(tree.predictors, recorded)).tolist():
        places.setdefault(int(tree.predictors[row, step]), {})[int(tree.targets[row, step])] = row, step
    if not (places := {node: options for node, options in places.items() if len(options) > 1}):
        return None

    def padded(rows: Sequence[Tensor], value: float) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=value)

    rows = list(map(recorded.index, places))
    streams = {}
    chances = {}
    reach = torch.zeros(len(places))
    for label, scored in scores.items():
        streams[label] = torch.stack([scored.recorded[site][rows] for site in sites]).float()
        at = [tuple(np.transpose(list(options.values()))) for options in places.values()]
        chances[label] = padded([scored.token_logprobs[place].softmax(0) for place in at], 0.0)
        reach += torch.stack([scored.token_logprobs.cumsum(1)[place].exp().sum() for place in at])
    weights = reach + 1e-12
    return Choices(
        streams,
        chances,
        padded([torch.tensor(list(options)) for options in places.values()], -1),
        weights / weights.sum(),
    )


def _by_token(choices: Choices, values: Tensor, tokens: Tensor) -> Float[Tensor, "choice token"]:
    """From [choice, option]. An option that is none of the tokens is left out."""
    return (values[..., None].float() * (choices.options[..., None] == tokens)).sum(1)


def _regression(
    inputs: Tensor, wanted: Tensor, allowed: Bool[Tensor, "choice token"], weights: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    """The matrix and the bias, for the stream as it is."""
    centre = inputs.mean(0)
    scale = (inputs - centre).square().mean().sqrt().clamp(min=1e-9)
    standard = torch.cat([(inputs - centre) / scale, torch.ones(len(inputs), 1)], dim=1)
    found = torch.zeros(standard.shape[1], wanted.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [found], max_iter=50, history_size=10, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = (
            _loss(standard @ found, wanted, allowed, weights)
            + penalty * found[:-1].square().sum()
            + 1e-4 * found[-1].square().sum()
        )
        value.backward()
        return value.detach()

    optimizer.step(loss)
    matrix = found.detach()[:-1] / scale
    return matrix, found.detach()[-1] - centre @ matrix


def _loss(logits: Tensor, wanted: Tensor, allowed: Tensor, weights: Tensor) -> Tensor:
    return -(wanted * logits.masked_fill(~allowed, -1e9).log_softmax(-1)).sum(-1) @ weights / weights.sum()


def _best_regression(
    inputs: Tensor, wanted: Tensor, allowed: Tensor, weights: Tensor, tunes: Tensor
) -> tuple[Tensor, Tensor]:
    """`tunes` marks the choices on which the penalty is chosen."""

    def held_out(penalty: float) -> float:
        matrix, bias = _regression(inputs[~tunes], wanted[~tunes], allowed[~tunes], weights[~tunes], penalty)
        return float(_loss(inputs[tunes] @ matrix + bias, wanted[tunes], allowed[tunes], weights[tunes]))

    return _regression(inputs, wanted, allowed, weights, min(PENALTIES, key=held_out) if tunes.any() else PENALTIES[0])


def fit(batch: Batch) -> Tables:
    if not (problems := list(filter(None, (choices_of(batch, case) for case in batch.cases)))):
        return {"entrance_readers": pd.DataFrame()}
    ids, counts = torch.cat([choices.options[choices.options >= 0] for choices in problems]).unique(return_counts=True)
    tokens = ids[counts.argsort(descending=True, stable=True)[:MOST_TOKENS]]
    allowed = torch.cat([_by_token(choices, choices.options >= 0, tokens) for choices in problems]) > 0
    weights = torch.cat([choices.weights for choices in problems])
    tunes = torch.cat([torch.full(choices.weights.shape, place % 3 == 2) for place, choices in enumerate(problems)])
    rows = []
    for stream, choice in FITTED:
        wanted = torch.cat([_by_token(choices, choices.chances[choice], tokens) for choices in problems])
        streams = torch.cat([choices.streams[stream] for choices in problems], dim=1)
        for layer, inputs in zip(
            [NO_STREAM, *layers_read(batch.rl.network.blocks)], [0 * streams[0], *streams], strict=True
        ):
            matrix, bias = _best_regression(inputs, wanted, allowed, weights, tunes)
            keys = {"stream": stream, "choice": choice, "layer": layer}
            rows += [
                keys | {"token": int(t), "bias": float(b), "weights": w.numpy()}
                for t, b, w in zip(tokens, bias, matrix.T, strict=True)
            ]
    return {"entrance_readers": pd.DataFrame(rows)}


def _predicted(reader: pd.DataFrame, stream: Tensor, choices: Choices) -> Float[Tensor, "choice option"]:
    """A token that the reader never met gets the logit 0."""
    logits = stream @ torch.tensor(np.stack(reader["weights"])).T + torch.tensor(reader["bias"].to_numpy()).float()
    by_option = (logits[:, None] * (choices.options[..., None] == torch.tensor(reader["token"].to_numpy()))).sum(-1)
    return by_option.masked_fill(choices.options < 0, -torch.inf).softmax(-1)


def judge(batch: Batch) -> Tables:
    """`entrance_reading`: the KL `divergence` of the reader's guess, and its probability for what RL has `given_up`.

    Both stand beside the control's. A problem with no choice at its entrance has no rows.
    """
    readers = dict(list(batch.results.table("entrance_readers").groupby(["stream", "choice", "layer"])))
    rows = []
    for case in batch.cases if readers else ():
        if not (choices := choices_of(batch, case)):
            continue
        lost = (choices.chances[BASE] >= TAKEN) & (choices.chances[RL] <= GIVEN_UP * choices.chances[BASE])
        masses = {f"given_up_{label}": _mass(choices, chances, lost) for label, chances in choices.chances.items()}
        for name, (fitted_on, read_from, choice) in internal_results.READERS.items():
            control = _predicted(readers[fitted_on, choice, NO_STREAM], 0 * choices.streams[read_from][0], choices)
            shared = masses | {
                "control": _divergence(choices, choice, control),
                "given_up_control": _mass(choices, control, lost),
            }
            for layer, stream in zip(layers_read(batch.rl.network.blocks), choices.streams[read_from], strict=True):
                guess = _predicted(readers[fitted_on, choice, layer], stream, choices)
                found = {"divergence": _divergence(choices, choice, guess), "given_up": _mass(choices, guess, lost)}
                rows.append({"problem": case.key, "reader": name, "layer": layer} | found | shared)
    return {"entrance_reading": pd.DataFrame(rows)}


def _divergence(choices: Choices, choice: str, guess: Tensor) -> float:
    truth = choices.chances[choice]
    return float((torch.xlogy(truth, truth) - torch.xlogy(truth, guess.clamp(min=1e-12))).sum(-1) @ choices.weights)


def _mass(choices: Choices, chances: Tensor, lost: Tensor) -> float:
    return float((chances * lost).sum(-1) @ choices.weights)
