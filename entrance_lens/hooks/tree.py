"""A prompt and its continuations as a prefix tree, so that each shared token is computed once."""

from collections.abc import Sequence

import numpy as np

from entrance_lens.hooks.prompts import ROLE_INDEX, Prompt
from entrance_lens.tasks.roles import Role


class Tree:
    """A node is a token that the model reads. A continuation's last token is only predicted, so it has none.

    Nodes are in depth-first order with the prompt first, so node j is an ancestor of node i, or i itself,
    exactly if j <= i < ends[j].
    """

    def __init__(self, prompt: Prompt, continuations: Sequence[Sequence[int]] = ()) -> None:
        self.prompt = prompt
        self.continuations = [tuple(continuation) for continuation in continuations]
        self.root = len(prompt.ids) - 1
        """The last token of the prompt, which predicts the first token of every continuation."""
        ids, parents, positions = list(prompt.ids), list(range(-1, self.root)), list(range(self.root + 1))
        roles = [Role.PROMPT] * self.root + [prompt.role_after("")]
        texts = {self.root: ""}
        children: dict[tuple[int, int], int] = {}

        self.lengths = np.array([len(continuation) for continuation in self.continuations], dtype=np.int64)
        self.written = np.arange(self.lengths.max(initial=0)) < self.lengths[:, None]
        """[continuation, step]: whether the continuation is this long."""
        self.predictors = np.full(self.written.shape, self.root)
        """[continuation, step]: the node that predicts this token."""
        self.targets = np.zeros(self.written.shape, dtype=np.int64)
        for row, continuation in sorted(enumerate(self.continuations), key=lambda item: item[1]):
            path = [self.root]
            for token in continuation[:-1]:
                parent = path[-1]
                path.append(children.setdefault((parent, token), len(ids)))
                if path[-1] == len(ids):
                    texts[len(ids)] = texts[parent] + prompt.codec.piece(token)
                    roles.append(prompt.role_after(texts[len(ids)]))
                    ids.append(token)
                    parents.append(parent)
                    positions.append(positions[parent] + 1)
            self.predictors[row, : len(continuation)] = path[: len(continuation)]
            self.targets[row, : len(continuation)] = continuation

        ends = list(range(1, len(ids) + 1))
        for node in range(len(ids) - 1, 0, -1):
            ends[parents[node]] = max(ends[parents[node]], ends[node])
        self.ids, self.parents, self.positions, self.ends = map(np.array, (ids, parents, positions, ends))
        self.roles = np.array([ROLE_INDEX[role] for role in roles])

    def __len__(self) -> int:
        return len(self.ids)

    def place_of(self, node: int) -> tuple[int, int]:
        """The first (continuation, step) whose token this node predicts."""
        row, step = np.argwhere((self.predictors == node) & self.written)[0].tolist()
        return row, step

    @property
    def step_roles(self) -> np.ndarray:
        """[continuation, step]: the index of each token's role, and -1 past the continuation's end."""
        return np.where(self.written, self.roles[self.predictors], -1)
