"""What each row has drawn so far, and the samples that come of it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from entrance_lens.engine.distribution import entropy, next_token
from entrance_lens.engine.edits import Record, at_positions
from entrance_lens.engine.forward import Pass
from entrance_lens.engine.plan import Plan
from entrance_lens.engine.roles import role_indices
from entrance_lens.models.network.sites import UNEMBEDDING, Site
from entrance_lens.tasks.format import Sampling

FIRST_STEPS = 128
"""The tables of steps begin this wide and double, so that a high length limit costs nothing by itself."""


@dataclass(frozen=True)
class Sample:
    """One completion, with any forced prefix. Its ids include the token that ended it."""

    text: str
    ids: tuple[int, ...]
    truncated: bool
    """Whether the length limit cut it off."""
    unreached: bool
    """Whether it has no position at which one of the edits acts."""
    logprobs: Float[np.ndarray, " step"]
    entropies: Float[np.ndarray, " step"]
    roles: Int[np.ndarray, " step"]
    """Indices into `ROLES`."""
    recorded: dict[Site, Float[Tensor, "position width"]]
    """At the steps that have a recorded role. Record the prompt's positions with `score`."""


class Row(NamedTuple):
    tree: int
    """Its prompt's index in the batch."""
    place: int
    """Its prompt's index in the call."""
    sample: int


class Draws:
    def __init__(self, rows: Sequence[Row], plan: Plan, sampling: Sampling, seed: int, record: Record) -> None:
        self.rows, self.plan, self.sampling, self.seed, self.record = rows, plan, sampling, seed, record
        self.prompts = [plan.prompts[row.place] for row in rows]
        self.prompt_lengths = np.array([len(prompt.ids) for prompt in self.prompts])
        self.lengths = np.zeros(len(rows), dtype=np.int64)
        self.ended, self.truncated = (np.zeros(len(rows), dtype=bool) for _ in range(2))
        self.ids, self.roles = np.zeros((len(rows), 0), np.int32), np.zeros((len(rows), 0), np.int8)
        """[row, step]. A forced token stands in `ids` beforehand, and any other step that is to come has -1."""
        self.logprobs, self.entropies, self.uniforms = (np.zeros((len(rows), 0), np.float32) for _ in range(3))
        self._recorded: list[dict[Site, list[Tensor]]] = [{site: [] for site in record.sites} for _ in rows]
        self._empty: dict[Site, Tensor] = {}

    def draw(self, done: Pass, rows: np.ndarray, nodes: np.ndarray) -> None:
        """The next token of each row, from its node of the pass. All rows come back from the device at once."""
        steps = self.lengths[rows]
        if steps.max() == self.ids.shape[1]:
            self._widen()
        nodes, node_of = np.unique(nodes, return_inverse=True)
        given = (nodes, node_of, self.uniforms[rows, steps], self.ids[rows, steps].astype(np.int64))
        chosen, own, uniforms, forced = (torch.as_tensor(x, device=done.stream.device) for x in given)
        sharing = torch.as_tensor(np.bincount(node_of), device=chosen.device)
        outputs, roles = done.read(chosen, samples=sharing), done.tokens.roles[chosen]
        table = next_token(outputs[UNEMBEDDING], roles, self.sampling, done.plan.temperatures)
        tokens = table.draw(own, uniforms).where(forced < 0, forced)
        columns = (tokens, table.of(own, tokens).where(forced < 0, 0), entropy(table.logprobs)[own], roles[own])
        drawn = torch.stack([column.float() for column in columns]).cpu().numpy()  # Exact for ids under 2 ** 24.
        at = rows, steps
        self.ids[at], self.logprobs[at], self.entropies[at], self.roles[at] = drawn
        self.lengths[rows] += 1
        for site in self.record.sites:
            wanted = np.isin(self.roles[at], role_indices(self.record.roles))
            wanted &= at_positions(
                self.record.positions, self.prompt_lengths[rows] - 1 + steps, self.prompt_lengths[rows]
            )
            values = outputs[site] if site in outputs else done.kept[site][chosen]
            values = values[torch.as_tensor(node_of[wanted], device=values.device)].cpu()
            self._empty[site] = values[:0]
            for row, value in zip(rows[wanted], values.split(1), strict=False):
                self._recorded[row][site].append(value)

    def result(self, row: int, unreached: bool) -> Sample:
        written = slice(0, self.lengths[row])
        ids = tuple(self.ids[row, written].tolist())
        return Sample(
            self.prompts[row].codec.decode(ids),
            ids,
            truncated=bool(self.truncated[row]),
            unreached=unreached,
            logprobs=self.logprobs[row, written].copy(),
            entropies=self.entropies[row, written].copy(),
            roles=self.roles[row, written].astype(np.int64),
            recorded={site: torch.cat([self._empty[site], *parts]) for site, parts in self._recorded[row].items()},
        )

    def _widen(self) -> None:
        """A generator's first numbers are the same however many it is asked for."""
        before = self.ids.shape[1]
        width = min(self.sampling.max_new_tokens, max(FIRST_STEPS, 2 * before))
        more = ((0, 0), (0, width - before))
        self.ids = np.pad(self.ids, more, constant_values=-1)
        self.roles = np.pad(self.roles, more, constant_values=-1)
        self.logprobs, self.entropies, self.uniforms = (
            np.pad(table, more) for table in (self.logprobs, self.entropies, self.uniforms)
        )
        for index in np.flatnonzero(~self.ended).tolist():
            row, key = self.rows[index], hashlib.sha256(self.prompts[index].key.encode()).digest()[:16]
            generator = np.random.default_rng([int.from_bytes(key), row.sample, self.seed])
            self.uniforms[index] = generator.random(width, np.float32)
            forced = self.plan.forced[row.place][:width]
            self.ids[index, : len(forced)] = forced
