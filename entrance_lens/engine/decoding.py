"""The decoding loop. Rows wait for room, and take the places of those that have ended.

When memory runs out, the youngest rows give up their pages and wait again. Their tokens are kept, and are fed through
the model once more before they draw another, so nothing that they draw changes.

On an accelerator, where no edit asks for roles, a step is launched before the text of the last one is read. The host
then reads while the device computes, and a row that a stop text ends costs one token more.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from entrance_lens import progress
from entrance_lens.engine.cache import Feed, Room
from entrance_lens.engine.distribution import entropy, next_token
from entrance_lens.engine.edits import Record, at_positions
from entrance_lens.engine.forward import Pass
from entrance_lens.engine.plan import Plan
from entrance_lens.engine.prompts import ROLE_INDEX, role_indices
from entrance_lens.engine.step_choice import GaveWay
from entrance_lens.models.sites import UNEMBEDDING, Site
from entrance_lens.tasks.format import Sampling
from entrance_lens.tasks.roles import EARLY_ROLES, ROLES, Reading

FIRST_STEPS = 128
"""The tables of steps begin this wide and double, so that a high length limit costs nothing by itself."""
_AFTER_THE_ENTRANCE = frozenset(ROLES) - EARLY_ROLES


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
    """A forced token's is 0."""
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
        self.rows = rows
        self.plan = plan
        self.sampling = sampling
        self.seed = seed
        self.record = record
        self.prompts = [plan.prompts[row.place] for row in rows]
        self.prompt_lengths = np.array([len(prompt.ids) for prompt in self.prompts])
        self.lengths = np.zeros(len(rows), dtype=np.int64)
        self.ended, self.truncated = (np.zeros(len(rows), dtype=bool) for _ in range(2))
        self.ids, self.roles = np.zeros((len(rows), 0), np.int32), np.zeros((len(rows), 0), np.int8)
        """[row, step]. A forced token stands in `ids` beforehand, and any other step that is to come has -1."""
        self.logprobs, self.entropies, self.uniforms = (np.zeros((len(rows), 0), np.float32) for _ in range(3))
        self._recorded: list[dict[Site, list[Tensor]]] = [{site: [] for site in record.sites} for _ in rows]
        self._empty: dict[Site, Tensor] = {}

    def draw(self, done: Pass, rows: np.ndarray, nodes: np.ndarray, row_roles: np.ndarray) -> None:
        """The next token of each row, from its node of the pass. All rows come back from the device at once."""
        steps = self.lengths[rows]
        if steps.max() == self.ids.shape[1]:
            self._widen()
        nodes, node_of = np.unique(nodes, return_inverse=True)
        given = (nodes, node_of, self.uniforms[rows, steps], self.ids[rows, steps].astype(np.int64))
        chosen, row_nodes, uniforms, forced = (torch.as_tensor(x, device=done.stream.device) for x in given)
        sharing = torch.as_tensor(np.bincount(node_of), device=chosen.device)
        outputs = done.read(chosen, samples=sharing)
        table = next_token(outputs[UNEMBEDDING], self.sampling, done.temperatures(chosen, self.sampling.temperature))
        tokens = table.draw(row_nodes, uniforms).where(forced < 0, forced)
        columns = (tokens, table.of(row_nodes, tokens).where(forced < 0, 0), entropy(table.logprobs)[row_nodes])
        drawn = torch.stack([column.float() for column in columns]).cpu().numpy()  # Exact for ids under 2 ** 24.
        at = rows, steps
        self.ids[at], self.logprobs[at], self.entropies[at] = drawn
        self.roles[at] = row_roles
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
            row = self.rows[index]
            key = hashlib.sha256(self.prompts[index].key.encode()).digest()[:16]
            generator = np.random.default_rng([int.from_bytes(key), row.sample, self.seed])
            self.uniforms[index] = generator.random(width, np.float32)
            forced = self.plan.forced[row.place][:width]
            self.ids[index, : len(forced)] = forced


class _Written(NamedTuple):
    """What the loop needs of a prefix's text."""

    reading: Reading
    tail: str = ""
    """Its end, in which a stop text may have begun."""


@dataclass(frozen=True)
class _Live:
    """The rows that are under way, and their distinct prefixes, the oldest first."""

    rows: np.ndarray
    prefixes: np.ndarray
    """Each row's."""
    texts: list[_Written]
    """Each prefix's, as are the rest. Where the host reads behind the device, they lack their newest token."""
    parents: np.ndarray
    """The prefix of the step before that it grew from, or -1."""
    leaders: np.ndarray
    """One of its rows."""

    def followed_by(self, younger: "_Live") -> "_Live":
        return _Live(
            np.append(self.rows, younger.rows),
            np.append(self.prefixes, younger.prefixes + len(self.texts)),
            self.texts + younger.texts,
            np.append(self.parents, np.full_like(younger.parents, -1)),
            np.append(self.leaders, younger.leaders),
        )

    def oldest(self, count: int) -> "_Live":
        kept = self.prefixes < count
        return _Live(
            self.rows[kept], self.prefixes[kept], self.texts[:count], self.parents[:count], self.leaders[:count]
        )


def _can_read_behind(prefill: Pass) -> bool:
    """A CPU gains nothing by it, and an edit at some roles needs each token's before the step."""
    return prefill.network.device.type != "cpu" and not (prefill.plan.at_roles or prefill.plan.swaps)


class Decoding:
    def __init__(
        self, draws: Draws, prefill: Pass, new_step: Callable[[], Callable[[Feed], Pass]], roots: np.ndarray, room: Room
    ) -> None:
        """`roots` has each prompt's last node in the prefill."""
        self.draws = draws
        self.prefill = prefill
        self.roots = roots
        self.room = room
        self.new_step = new_step
        self.only_at = cache(prefill.plan.only_at)
        self.trees, self.places, _ = np.array(draws.rows).T
        self.waiting = np.flatnonzero(~draws.ended & ~self._outgrows(draws.prompt_lengths + draws.lengths))
        self.fed = np.zeros(len(draws.rows), dtype=np.int64)
        """How many of each row's tokens its prefix has."""
        readings = {row.tree: prompt.reading for row, prompt in zip(draws.rows, draws.prompts, strict=True)}
        self.unwritten = [_Written(readings[tree]) for tree in range(len(roots))]
        self.reads_behind = _can_read_behind(prefill)
        self._reported = (int(draws.lengths.sum()), float(draws.ended.sum()))

    def _outgrows(self, lengths: np.ndarray) -> np.ndarray:
        """Under LongRoPE, a row that passes the short context is left for a decoding from the long rotation."""
        return self.prefill.network.is_long(lengths) & (not self.prefill.tokens.are_long)

    def run(self) -> None:
        """Until every row has ended. If the compiled step gives way, all rows start again under the plain one."""
        step = self.new_step()
        nobody = self.waiting[:0]
        live = self._admit(_Live(nobody, nobody, [], nobody, nobody))
        while len(live.rows):
            live = self._fit(live)
            try:
                done = step(self._feed(live))
            except GaveWay:
                step = self.new_step()
                live = self._admit(self._only_oldest(live, 0))
                continue
            if self.reads_behind:
                live = self._caught_up(live)
            self._draw(done, live.rows, live.prefixes, live.texts)
            live = self._admit(self._grown(live.rows, live.prefixes, live.texts))
            self._report()

    def _report(self) -> None:
        """Until rows end, their tokens count as a share of the length limit."""
        tokens = int(self.draws.lengths.sum())
        (tokens_before, samples_before) = self._reported
        samples = max(float(self.draws.ended.sum()), tokens / self.room.max_new_tokens)
        progress.sampled(tokens - tokens_before, samples - samples_before)
        self._reported = tokens, samples

    def _admit(self, live: _Live) -> _Live:
        lengths = self.draws.lengths
        while len(self.waiting):
            expected = self.room.expected_length(lengths, self.draws.ended)
            if not (count := self.room.starting(lengths[live.rows], lengths[self.waiting], expected)):
                break
            new, self.waiting = np.split(self.waiting, [count])
            self.fed[new] = 0
            self._draw(self.prefill, new, self.trees[new], self.unwritten)
            live = live.followed_by(self._grown(new, self.trees[new], self.unwritten))
        return live

    def _fit(self, live: _Live) -> _Live:
        count = self.room.staying(self.fed[live.leaders])
        return live if count == len(live.texts) else self._only_oldest(live, count)

    def _only_oldest(self, live: _Live, count: int) -> _Live:
        self.waiting = np.append(np.sort(live.rows[live.prefixes >= count]), self.waiting)
        return live.oldest(count)

    def _feed(self, live: _Live) -> Feed:
        """The next step's input. Once every text is past its first opening, edits that act only up to there stop."""
        leaders = live.leaders
        steps = self.fed[live.leaders] - 1
        roles = np.array([ROLE_INDEX[text.reading.role] for text in live.texts])
        all_are_past = all(text.reading.is_past_entrance for text in live.texts)
        plan = self.only_at(_AFTER_THE_ENTRANCE) if all_are_past else self.prefill.plan
        positions = self.draws.prompt_lengths[leaders] + steps
        tokens = np.stack([self.draws.ids[leaders, steps], positions, roles, self.places[leaders]])
        return Feed(plan, tokens, live.parents, self.trees[leaders])

    def _draw(self, done: Pass, rows: np.ndarray, prefixes: np.ndarray, texts: list[_Written]) -> None:
        """A row that is being computed again has its next token already."""
        is_due = self.fed[rows] == self.draws.lengths[rows]
        if is_due.any():
            roles = np.array([ROLE_INDEX[text.reading.role] for text in texts])
            nodes = self.roots[prefixes] if done is self.prefill else prefixes
            self.draws.draw(done, rows[is_due], nodes[is_due], roles[prefixes[is_due]])

    def _grown(self, rows: np.ndarray, prefixes: np.ndarray, texts: list[_Written]) -> _Live:
        """Take in each row's next token. Rows that have the same one after the same prefix still share a prefix."""
        tokens = self.draws.ids[rows, self.fed[rows]]
        self.fed[rows] += 1
        _, first, child_of = np.unique(prefixes << 32 | tokens, return_index=True, return_inverse=True)
        leaders = rows[first]
        parents = prefixes[first]
        has_room = self.fed[leaders] < self.room.max_new_tokens
        stays = has_room & ~self._outgrows(self.draws.prompt_lengths[leaders] + self.fed[leaders])
        grown = []
        for parent, row, token, can_wait in zip(parents, leaders.tolist(), tokens[first].tolist(), stays, strict=True):
            is_read_later = self.reads_behind and can_wait and token not in self.draws.prompts[row].codec.end_ids
            grown.append(texts[parent] if is_read_later else self._extended(texts[parent], row, token))
        stopped = np.array([text is None for text in grown], dtype=bool)
        self.draws.ended[rows] = (stopped | ~has_room)[child_of]
        self.draws.truncated[rows] = (~has_room & ~stopped)[child_of]
        goes_on = stays & ~stopped
        kept = goes_on[child_of]
        renumbered = goes_on.cumsum() - 1
        texts = [text for text, is_live in zip(grown, goes_on, strict=True) if text and is_live]
        return _Live(rows[kept], renumbered[child_of[kept]], texts, parents[goes_on], leaders[goes_on])

    def _caught_up(self, live: _Live) -> _Live:
        """Read the tokens that the running step was fed. Rows that stop there leave, and no prefix moves."""
        newest = self.draws.ids[live.leaders, self.fed[live.leaders] - 1]
        read = list(map(self._extended, live.texts, live.leaders.tolist(), newest.tolist()))
        stopped = np.array([text is None for text in read])[live.prefixes]
        self.draws.ended[live.rows[stopped]] = True
        texts = [text or before for text, before in zip(read, live.texts, strict=True)]
        return replace(live, rows=live.rows[~stopped], prefixes=live.prefixes[~stopped], texts=texts)

    def _extended(self, text: _Written, row: int, token: int) -> _Written | None:
        """The text with the row's newest token, or None if that token ends it."""
        prompt = self.draws.prompts[row]
        if token in prompt.codec.end_ids:
            return None
        piece = prompt.codec.piece(token)
        tail = text.tail + piece
        if any(stop in tail for stop in prompt.stops):
            return None
        return _Written(text.reading.after(piece), tail[-max(map(len, prompt.stops), default=1) :])
