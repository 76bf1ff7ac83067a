"""The paged cache, and how many rows it takes at once."""

import copy
import dataclasses
from contextlib import contextmanager

import numpy as np
import pytest
from tiny import plain_logits

from entrance_lens.engine import cache
from entrance_lens.hooks import ForcedPrefix, ModuleSwap, Role, Sampling, branches, memory_budget, sample
from entrance_lens.tasks.roles import WholeText

pytestmark = pytest.mark.unchecked


@contextmanager
def caches(monkeypatch):
    """At each step: the prefixes, and the bytes that their keys and values take."""
    steps, advance = [], cache.PagedCache.advance

    def watched(self, parents, prompts):
        advance(self, parents, prompts)
        steps.append((len(parents), sum(pool.nbytes for pool in self.stored.values())))

    with monkeypatch.context() as patch:
        patch.setattr(cache.PagedCache, "advance", watched)
        yield steps


def test_rows_are_admitted_by_what_they_use_and_not_by_the_length_limit(llama, monkeypatch):
    written = ForcedPrefix([(40 + row, 41, 42, 0) for row in range(100)])
    prompts, counts = [dataclasses.replace(llama.prompts[0], stop="")] * 100, {}
    for limit in (8, 16_000):
        with memory_budget(4e-3), caches(monkeypatch) as steps:
            sample(llama.rl, prompts, 1, Sampling(max_new_tokens=limit), edits=[written])
        counts[limit] = len(steps)
        assert max(size for _, size in steps) <= 4e6
    assert counts[16_000] <= counts[8] + 3


def test_long_samples_over_many_pages_have_the_models_own_probabilities(pair):
    codec = copy.copy(pair.rl.codec)
    codec.end_ids = ()
    prompt = dataclasses.replace(pair.prompts[0], stop="", codec=codec, reading=WholeText(lambda _: Role.OTHER))
    (drawn,) = sample(pair.rl, [prompt], 3, Sampling(max_new_tokens=140), edits=[ForcedPrefix([tuple(range(40, 80))])])
    for one in drawn:
        table = plain_logits(pair.rl.model, prompt, one.ids).log_softmax(-1)
        np.testing.assert_allclose(one.logprobs[40:], table[range(140), one.ids][40:], atol=2e-4)


def test_pages_move_down_after_a_donor_has_sat_out_their_growth(llama):
    """The donor stops while each row has one page. Three rows end together when each has three."""
    prompt = dataclasses.replace(
        llama.prompts[0], stop="", reading=WholeText(lambda text: Role.FIRST_OPERAND if len(text) < 4 else Role.OTHER)
    )
    short, long = [(40 + row, *[50] * 70, 0) for row in range(3)], (43, *[50] * 80)

    def drawn(forced):
        edits = [ModuleSwap(llama.base, branches([2]), [Role.FIRST_OPERAND]), ForcedPrefix(forced)]
        return sample(llama.rl, [prompt] * len(forced), 1, Sampling(max_new_tokens=90), edits=edits)[-1][0]

    together, alone = drawn([*short, long]), drawn([long] * 4)
    assert together.ids == alone.ids
    np.testing.assert_allclose(together.logprobs, alone.logprobs, atol=1e-4)


def test_a_page_table_gives_every_prefix_its_own_tokens_in_the_first_pages():
    generator, table, held, written = np.random.default_rng(0), cache.PageTable(), np.zeros((400, cache.PAGE), int), []
    for step in range(200):
        alive = [place for place in range(len(written)) if generator.random() > 0.02]
        parents = np.array([*alive, *generator.integers(-1, len(written), size=int(len(alive) < 12))])
        copies = table.advance(parents)
        held[copies.destinations] = held[copies.sources]
        newest = 100 * step + np.arange(len(parents))
        held[table.last_pages, (table.lengths - 1) % cache.PAGE] = newest
        written = [[*(written[p] if p >= 0 else ()), token] for p, token in zip(parents, newest, strict=True)]
        assert sorted(table.by_prefix) == list(range(sum(-(-len(own) // cache.PAGE) for own in written)))
        for own, places in zip(written, np.split(table.by_prefix, table.offsets[1:]), strict=True):
            assert held[places].ravel()[: len(own)].tolist() == own
    assert table.lengths.max() > 3 * cache.PAGE
