"""Where two checkpoints disagree along a text, token by token: the user's own texts, or a study's samples.

Both checkpoints read the same tokens. Logits are made for a few tokens at a time, and are reduced to a few numbers a
token where they were made, so nothing as wide as the vocabulary is kept or leaves the device.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from entrance_lens.engine.budget import Budget
from entrance_lens.engine.decoding import Sample
from entrance_lens.engine.distribution import Distribution, entropy, next_token
from entrance_lens.engine.forest import pack
from entrance_lens.engine.forward import Pass
from entrance_lens.engine.own_pass import over_forest, tokens_computed
from entrance_lens.engine.plan import Plan
from entrance_lens.engine.prompts import NO_ROLES, Prompt, as_prompt
from entrance_lens.engine.tree import Passage, Tree
from entrance_lens.engine.variants import Edges, by_rows
from entrance_lens.errors import InputError
from entrance_lens.models.checkpoint import Checkpoint, Model, choose_device, choose_dtype, find, load, refuse_thickets
from entrance_lens.models.codec import Codec, context_length
from entrance_lens.models.pair import check_pair
from entrance_lens.models.sites import UNEMBEDDING
from entrance_lens.models.source import Source
from entrance_lens.progress import bar, say
from entrance_lens.tasks.format import Sampling
from entrance_lens.tasks.roles import ROLES, Role

_WHAT_A_TEXT_IS = "Each text is a string, or a pair (prompt, completion). For a chat, give (messages, reply)."


def divergence(
    base: Model,
    rl: Model,
    texts: str | Iterable[Any],
    *,
    sampling: Sampling | None = None,
    tokenizer: Any = None,
    device: str = "auto",
    dtype: str = "auto",
) -> pd.DataFrame:
    """How far two checkpoints' next-token distributions lie apart, at every token of your own texts.

    Both read the RL tokenizer's ids. Memory grows in line with the longest text, and `hooks.memory_budget` sizes the
    batches. In bfloat16 a divergence of a thousandth of a nat can be rounding.

    Args:
        base: A hub id, a folder, `organism:base`, or a loaded model.
        rl: The same.
        texts: One string, or a list. An item is a string, which is read from its second token on, or a pair
            `(prompt, completion)`, of which the completion is read. A prompt is text, chat messages or a result of
            `hooks.make_prompt`. A completion is text, token ids or a result of `hooks.sample`.
        sampling: The temperature, top-p and top-k to compare under. By default, the plain distributions. Where tokens
            are cut, a log-probability or a KL divergence can be infinite.
        tokenizer: For loaded models that have none.
        device: `auto` takes a GPU if there is one.
        dtype: `auto` is float32 on a CPU, and otherwise the RL checkpoint's own.

    Returns:
        A row for each token, with its `text` (the place in your list), `step`, `token`, `id` and `role`, which is
        `other` unless the prompt came from a task. The rest is of the distributions that predict it, in nats:
        `divergence` (Jensen-Shannon, at most ln 2), `kl_rl_base` (KL(RL || base)), `kl_base_rl`, `base_entropy` and
        `rl_entropy`; the token's `base_logprob` and `rl_logprob`; and the likeliest tokens, `base_choice` and
        `rl_choice`.

    Example:
        tokens = divergence("organism:base", "organism:rl", [("use 2 3 5 7 make 17 :", " 2 + 3 = 5 ; 5 + 5 = 10")])
        tokens.nlargest(3, "divergence")
    """
    if not isinstance(sampling, Sampling | None):
        raise InputError("Give `sampling` as hooks.Sampling(temperature=..., top_p=...), or as task.format.sampling.")
    listed = _as_list(texts)
    base_source = find(base, tokenizer)
    sources = [base_source, find(rl, tokenizer, base_source)]
    refuse_thickets(*sources)
    for note in check_pair(*sources):
        say(f"note: {note}")
    codec = Codec.for_sources(sources)
    trees = _trees_of(listed, codec, sources)

    chosen_device = choose_device(device, sources)
    chosen_dtype = choose_dtype(dtype, chosen_device, sources)
    base, rl = (
        given
        if isinstance(given, Checkpoint) and device == dtype == "auto"
        else load(source, [chosen_device], chosen_dtype)
        for given, source in zip((base, rl), sources, strict=True)
    )
    tables = []
    with bar("tokens", sum(len(tree.continuations[0]) for tree in trees.values())) as advance:
        for table in compared_tokens(base, rl, list(trees.values()), sampling or Sampling()):
            tables.append(table)
            advance(len(table))
    return _in_words(pd.concat(tables, ignore_index=True), trees, codec)


def _as_list(texts: str | Iterable[Any]) -> list[Any]:
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, Iterable) or isinstance(texts, Mapping | pd.DataFrame):
        raise InputError(f"Give the texts as a list, not as a {type(texts).__name__}. {_WHAT_A_TEXT_IS}")
    if isinstance(texts, tuple) and len(texts) == 2:
        raise InputError("A bare pair may be one text or two. Give a list: [(prompt, completion)], or [first, second].")
    return list(texts)


def _trees_of(texts: Sequence[Any], codec: Codec, sources: Sequence[Source]) -> dict[int, Tree]:
    """By their place in the list, those that have a token to predict."""
    trees = {}
    for number, text in enumerate(texts):
        try:
            prompt, ids = _tokenized(text, codec)
            if prompt and ids:
                _check_fit(prompt, ids, sources)
                has_roles = prompt.reading is not NO_ROLES
                trees[number] = Tree(prompt, [ids if has_roles else Passage(ids, (Role.OTHER,) * len(ids))])
        except InputError as error:
            raise InputError(f"Text {number}: {error}") from None
    if not trees:
        raise InputError(
            "There is no token to predict. Give a text of two or more tokens, or a prompt and a completion."
        )
    return trees


def _tokenized(text: Any, codec: Codec) -> tuple[Prompt | None, tuple[int, ...]]:
    """What is given, and what is predicted. Of a plain string, the first token is given."""
    if isinstance(text, str):
        if not text.strip():
            return None, ()
        whole = as_prompt(text, codec)
        return replace(whole, ids=whole.ids[:1]), whole.ids[1:]
    if not isinstance(text, tuple | list) or len(text) != 2 or isinstance(text[0], Mapping):
        raise InputError(f"It is a {type(text).__name__}. {_WHAT_A_TEXT_IS}")
    question, completion = text
    prompt = as_prompt(question, codec)
    if isinstance(completion, str):
        return prompt, prompt.encode_exactly(completion) if completion else ()
    ids = completion.ids if isinstance(completion, Sample) else completion
    ids = ids.tolist() if isinstance(ids, Tensor | np.ndarray) else ids
    if not isinstance(ids, tuple | list) or not all(isinstance(token, Integral) for token in ids):
        raise InputError("A completion is one string, one list of token ids, or one sample. Give a pair for each.")
    return prompt, tuple(map(int, ids))


def _check_fit(prompt: Prompt, ids: tuple[int, ...], sources: Sequence[Source]) -> None:
    read = len(prompt.ids) + len(ids) - 1
    for source in sources:
        if min(ids) < 0 or max(ids) >= source.config.vocab_size:
            raise InputError(f"Token ids run from 0 to {source.config.vocab_size - 1}. Use this model's tokenizer.")
        context = context_length(source.config)
        if context and read > context:
            raise InputError(
                f"It has {read + 1:,} tokens, and '{source.name}' has a context of {context:,}. Shorten it."
            )


def _in_words(table: pd.DataFrame, trees: Mapping[int, Tree], codec: Codec) -> pd.DataFrame:
    """With texts in place of the indices of roles and tokens."""
    written = [tree.continuations[0] for tree in trees.values()]
    table.insert(0, "text", np.repeat(list(trees), list(map(len, written))))
    table.insert(2, "token", [piece for ids in written for piece in _pieces(ids, codec)])
    table["role"] = table["role"].map({index: role.value for index, role in enumerate(ROLES)})
    for column in ("base_choice", "rl_choice"):
        spellings = {token: _pieces([token], codec)[0] for token in table[column].unique().tolist()}
        table[column] = table[column].map(spellings)
    return table


def _pieces(ids: Sequence[int], codec: Codec) -> list[str]:
    """Each token's text. They join to the whole, so a character of several tokens stands at the first of them."""
    pieces = []
    for is_an_end, alike in groupby(ids, lambda token: token in codec.end_ids):
        run = list(alike)
        if is_an_end:
            pieces += [codec.tokenizer.decode([token]) for token in run]
        else:
            text = codec.decode(run)
            pieces += [text[start:end] for start, end in pairwise([0, *codec.offsets(run)])]
    return pieces


def compared_tokens(
    base: Checkpoint, rl: Checkpoint, trees: Sequence[Tree], sampling: Sampling
) -> Iterator[pd.DataFrame]:
    """A table for each batch of trees, with a row for each token of each continuation, in order.

    It has the columns of `divergence` but for `text` and `token`. Roles and choices are indices.
    """
    budget = Budget(rl)
    sizes = [tokens_computed(tree, rl.network) for tree in trees]

    def tokens_at_once() -> int:
        """Under LongRoPE each text goes alone, with the rotation for its own length."""
        return 1 if rl.network.short_context else budget.fit(2 * budget.costs.block)

    def compare(batch: range) -> pd.DataFrame:
        return _compare_batch(base, rl, [trees[index] for index in batch], sampling, budget)

    return budget.run(sizes, tokens_at_once, compare)


@torch.no_grad()
def _compare_batch(
    base: Checkpoint, rl: Checkpoint, trees: Sequence[Tree], sampling: Sampling, budget: Budget
) -> pd.DataFrame:
    device = rl.network.device
    base_pass, places = _read(base, trees)
    rl_pass, _ = _read(rl, trees)
    edges = Edges(trees, places)
    by_edge: dict[str, Tensor] = {}  # Filled in place: small results between large tensors would fragment the heap.
    for nodes, row_of_edge, some_edges in by_rows(edges.nodes, budget.fit(2 * budget.costs.logit_row)):
        base_logits = _logits(base_pass, nodes).to(device)
        rl_logits = _logits(rl_pass, nodes)
        rows = torch.as_tensor(row_of_edge, device=device)
        tokens = torch.as_tensor(edges.tokens[some_edges], device=device)
        for name, values in _measures(base_logits, rl_logits, rows, tokens, sampling).items():
            if name not in by_edge:
                by_edge[name] = values.new_empty(len(edges.nodes))
            by_edge[name][some_edges] = values

    edge_of_token = np.concatenate([of.numpy()[tree.written] for of, tree in zip(edges.of_tree, trees, strict=True)])
    columns = {
        "step": np.concatenate([tree.written.nonzero()[1] for tree in trees]),
        "id": edges.tokens[edge_of_token],
        "role": np.concatenate([tree.step_roles[tree.written] for tree in trees]),
    }
    return pd.DataFrame(columns | {name: values.cpu().numpy()[edge_of_token] for name, values in by_edge.items()})


def _read(checkpoint: Checkpoint, trees: Sequence[Tree]) -> tuple[Pass, list[np.ndarray]]:
    """Its pass through the blocks, and for each tree its nodes' places in that."""
    network = checkpoint.network
    forest, places = pack(trees, range(len(trees)), network.device, shared=0)
    forest = replace(forest, are_long=network.is_long(forest.depth))
    return over_forest(Plan(checkpoint, (), ()), network, forest), places


def _logits(done: Pass, nodes: np.ndarray) -> Float[Tensor, "token vocabulary"]:
    return done.read(torch.as_tensor(nodes, device=done.stream.device))[UNEMBEDDING]


def _measures(
    base_logits: Tensor, rl_logits: Tensor, rows: Tensor, tokens: Tensor, sampling: Sampling
) -> dict[str, Tensor]:
    """A value of each for each of the `tokens`, which follow these `rows` of the logits."""
    vocabulary = rl_logits.shape[1]
    base = next_token(base_logits, sampling)
    rl = next_token(rl_logits, sampling)
    base_logprobs = _every_logprob(base, vocabulary)
    rl_logprobs = _every_logprob(rl, vocabulary)
    base_chances = base_logprobs.exp()
    rl_chances = rl_logprobs.exp()
    log_ratios = rl_logprobs - base_logprobs
    return {
        "divergence": jensen_shannon(base_chances, rl_chances)[rows],
        "kl_rl_base": _expected(log_ratios, rl_chances).clamp(min=0)[rows],
        "kl_base_rl": _expected(-log_ratios, base_chances).clamp(min=0)[rows],
        "base_entropy": entropy(base.logprobs)[rows],
        "rl_entropy": entropy(rl.logprobs)[rows],
        "base_logprob": base_logprobs[rows, tokens],
        "rl_logprob": rl_logprobs[rows, tokens],
        "base_choice": base_logits.argmax(-1)[rows],
        "rl_choice": rl_logits.argmax(-1)[rows],
    }


def _every_logprob(distribution: Distribution, vocabulary: int) -> Float[Tensor, "token vocabulary"]:
    if distribution.ids is None:
        return distribution.logprobs
    impossible = distribution.logprobs.new_full((len(distribution.ids), vocabulary + 1), -torch.inf)
    return impossible.scatter_(1, distribution.ids, distribution.logprobs)[:, :vocabulary]


def jensen_shannon(
    first: Float[Tensor, "token vocabulary"], second: Float[Tensor, "token vocabulary"]
) -> Float[Tensor, " token"]:
    """In nats, from probabilities."""
    of_mixture, of_first, of_second = (torch.special.entr(x).sum(-1) for x in ((first + second) / 2, first, second))
    return (of_mixture - (of_first + of_second) / 2).clamp(min=0)


def _expected(values: Tensor, chances: Tensor) -> Tensor:
    """A token that cannot be drawn adds nothing, whatever its value."""
    return torch.where(chances > 0, chances * values, 0).sum(-1)
