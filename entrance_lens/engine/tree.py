"""A prompt and its continuations as a prefix tree, so that each shared token is computed once, and its scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from torch import Tensor

from entrance_lens.engine.prompts import ROLE_INDEX, Prompt
from entrance_lens.errors import InputError
from entrance_lens.models.sites import Site
from entrance_lens.tasks.roles import Reading, Role


@dataclass(frozen=True)
class Passage:
    """Tokens whose roles are stated, and not told from the text before each."""

    ids: tuple[int, ...] = ()
    roles: tuple[Role, ...] = ()


class Tree:
    """A prompt and its continuations, to be scored with each shared token computed once.

    A node is a token that the model reads. A continuation's last token is only predicted, so it has none.

    Nodes are in depth-first order with the prompt first, so node j is an ancestor of node i, or i itself,
    exactly if j <= i < ends[j]. A token that predicts two roles in two continuations has a node for each.

    Args:
        prompt: From `make_prompt` or `as_prompt`.
        continuations: Texts or token ids. Text is scored as it stands, with no end-of-sequence token after it.
        stems: For each continuation, a passage that comes before it and is taken as given.
    """

    def __init__(
        self, prompt: Prompt, continuations: Sequence[str | Sequence[int] | Passage] = (), stems: Sequence[Passage] = ()
    ) -> None:
        if not isinstance(prompt, Prompt) or isinstance(continuations, str):
            raise InputError("A Tree takes a Prompt, from make_prompt or as_prompt, and a list of continuations.")
        self.prompt = prompt
        known: dict[tuple[int, int], Reading] = {}
        encoded = (prompt.encode_exactly(c) if isinstance(c, str) else c for c in continuations)
        passages = [c if isinstance(c, Passage) else _with_roles(prompt, c, known) for c in encoded]
        self.continuations = [passage.ids for passage in passages]
        self.stems = list(stems) or [Passage()] * len(passages)
        self.root = len(prompt.ids) - 1
        """The last token of the prompt."""

        grown = _Branches()
        nodes = {}
        paths = []
        for stem, passage in zip(self.stems, passages, strict=True):
            if id(stem) not in nodes:
                nodes[id(stem)] = grown.extend(-1, (prompt.ids[-1], *stem.ids), stem.roles)
            last = nodes[id(stem)][-1] if stem.ids else -1
            paths.append(grown.extend(last, ((stem.ids or prompt.ids)[-1], *passage.ids), passage.roles))
        if not grown.nodes:
            grown.extend(-1, prompt.ids[-1:], [prompt.reading.role])

        ids = list(prompt.ids[:-1])
        parents = list(range(-1, self.root - 1))
        positions = list(range(self.root))
        roles = [ROLE_INDEX[Role.PROMPT]] * self.root
        place = {-1: self.root - 1}
        for node, (parent, token, role) in grown.depth_first():
            place[node] = len(ids)
            ids.append(token)
            roles.append(role)
            parents.append(place[parent])
            positions.append(self.root if parent < 0 else positions[place[parent]] + 1)
        ends = list(range(1, len(ids) + 1))
        for node in range(len(ids) - 1, 0, -1):
            if parents[node] >= 0:
                ends[parents[node]] = max(ends[parents[node]], ends[node])
        self.ids, self.parents, self.positions, self.ends, self.roles = map(
            np.array, (ids, parents, positions, ends, roles)
        )

        self.lengths = np.array([len(continuation) for continuation in self.continuations], dtype=np.int64)
        self.written = np.arange(self.lengths.max(initial=0)) < self.lengths[:, None]
        """[continuation, step]: whether the continuation is this long."""
        self.predictors = np.full(self.written.shape, self.root)
        """[continuation, step]: the node that predicts this token."""
        self.predictors[self.written] = [place[node] for path in paths for node in path]
        self.targets = np.zeros(self.written.shape, dtype=np.int64)
        self.targets[self.written] = [token for continuation in self.continuations for token in continuation]

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def depth(self) -> int:
        """The tokens of its longest sequence."""
        return int(self.positions.max()) + 1

    def place_of(self, node: int) -> tuple[int, int]:
        """The first (continuation, step) whose token this node predicts."""
        row, step = np.argwhere((self.predictors == node) & self.written)[0].tolist()
        return row, step

    @property
    def step_roles(self) -> np.ndarray:
        """[continuation, step]: the index of each token's role, and -1 past the continuation's end."""
        return np.where(self.written, self.roles[self.predictors], -1)


def _with_roles(prompt: Prompt, ids: Sequence[int], known: dict[tuple[int, int], Reading]) -> Passage:
    """`known` has what each reading, by its id, became with a token. So a start that is shared is read once."""
    reading = prompt.reading
    roles = []
    for token in ids:
        roles.append(reading.role)
        if (step := (id(reading), token)) not in known:
            known[step] = reading.after(prompt.codec.piece(token))
        reading = known[step]
    return Passage(tuple(ids), tuple(roles))


class _Branches:
    """The nodes from the prompt's last token on, numbered as they are met. Their common parent is -1."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[int, int, int], int] = {}
        """By parent, token and role."""

    def extend(self, parent: int, tokens: Sequence[int], roles: Sequence[Role]) -> list[int]:
        path = []
        for token, role in zip(tokens, roles, strict=False):
            path.append(parent := self.nodes.setdefault((parent, token, ROLE_INDEX[role]), len(self.nodes)))
        return path

    def depth_first(self) -> list[tuple[int, tuple[int, int, int]]]:
        children: dict[int, list[tuple[int, tuple[int, int, int]]]] = {}
        for key in sorted(self.nodes, reverse=True):
            children.setdefault(key[0], []).append((self.nodes[key], key))
        order = []
        stack = children[-1]
        while stack:
            order.append(stack.pop())
            stack += children.get(order[-1][0], ())
        return order


@dataclass(frozen=True)
class Scored:
    """One tree's scores, on the CPU. Values past a continuation's end are 0."""

    tree: Tree
    token_logprobs: Float[Tensor, "continuation step"]
    entropies: Float[Tensor, "continuation step"]
    unreached: Bool[np.ndarray, " continuation"]
    """Whether the continuation has no position at which one of the edits acts."""
    recorded: dict[Site, Float[Tensor, "node *width"]]
    recorded_nodes: Int[np.ndarray, " node"]
    """The tree's nodes that were recorded."""

    @property
    def logprobs(self) -> Float[Tensor, " continuation"]:
        return self.token_logprobs.sum(-1)
