"""The step of fixed shape draws what the plain one does. Compiling takes minutes, so most tests stand in for it."""

import copy
import dataclasses
import gc
import itertools
import weakref
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from tiny import CONFIGS, EDITS

from entrance_lens import load_checkpoint
from entrance_lens.engine import fixed_step, step_choice
from entrance_lens.engine.cache import PAGE
from entrance_lens.engine.flex_cache import Layout, Pool
from entrance_lens.errors import InputError
from entrance_lens.hooks import ROLES, Gates, Hook, Record, Role, Sampling, Site, branches, memory_budget, sample
from entrance_lens.models.parts import Positions
from entrance_lens.tasks.roles import EARLY_ROLES, WholeText

pytestmark = pytest.mark.unchecked
SHORT, LONG = Sampling(temperature=1.6, max_new_tokens=10), Sampling(temperature=1.6, max_new_tokens=2 * PAGE + 5)


def listed_pages_only(query, keys, values, score_mod, mask, scale, kernel_options):
    """What FlexAttention computes once it is compiled."""
    slots = (mask.kv_indices[:, 0, 0, :, None] * PAGE + torch.arange(PAGE))[:, : mask.kv_num_blocks.max()].flatten(1)
    listed = torch.arange(slots.shape[1]) < mask.kv_num_blocks[:, 0] * PAGE
    seen = listed & mask.mask_mod(torch.arange(len(query))[:, None], None, None, slots)
    scores = query @ keys[0, :, slots].transpose(0, 1).mT * scale
    scores = score_mod(scores) if score_mod else scores
    return scores.where(seen[:, None, None], -torch.inf).softmax(-1) @ values[0, :, slots].transpose(0, 1)


@pytest.fixture(autouse=True)
def no_trial_yet(monkeypatch):
    monkeypatch.setattr(step_choice, "_agreed", Counter())
    monkeypatch.setattr(step_choice, "_failed", set())


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(fixed_step, "_compiled", lambda function: function)
    monkeypatch.setattr(fixed_step, "flex_attention", listed_pages_only)


@pytest.fixture
def draw(monkeypatch):
    def by(step, model, prompts, sampling, **settings):
        monkeypatch.setenv(step_choice.VARIABLE, step)
        return [one for group in sample(model, prompts, 5, sampling, **settings) for one in group]

    return by


def role_by_length(text):
    return [Role.FIRST_OPERAND, Role.FIRST_OPERATOR, Role.SECOND_OPENING, Role.LATER_CHOICE][min(3, len(text) // 2)]


def endless(pair):
    codec = copy.copy(pair.rl.codec)
    codec.end_ids = ()
    return [
        dataclasses.replace(prompt, stop="", codec=codec, reading=WholeText(role_by_length)) for prompt in pair.prompts
    ]


def assert_same(ours, theirs):
    """Rounding may turn one sample, which then goes its own way."""
    same = [(a, b) for a, b in zip(ours, theirs, strict=True) if a.ids == b.ids]
    assert len(same) >= len(ours) - 1
    np.testing.assert_allclose(
        *(np.concatenate([own.logprobs for own in side]) for side in zip(*same, strict=True)), atol=1e-3
    )


def assert_every_edit_draws_the_same(pair, draw, sampling):
    for edits in (make(pair.base) for make in EDITS.values()):
        assert_same(*(draw(step, pair.rl, endless(pair), sampling, edits=edits) for step in ("compiled", "plain")))
    assert step_choice._agreed and not step_choice._failed


def test_every_family_draws_the_same_tokens_under_every_edit(pair, draw, stand_in):
    assert_every_edit_draws_the_same(pair, draw, SHORT)


@pytest.mark.compiled
def test_so_it_does_when_compiled(pair, draw):
    assert_every_edit_draws_the_same(pair, draw, LONG)


@pytest.mark.compiled
def test_a_compiled_step_does_not_copy_the_cache(llama, monkeypatch):
    """The CPU's FlexAttention sets as much memory aside, and leaves it unused. So another reader stands in."""
    monkeypatch.setattr(
        fixed_step, "flex_attention", lambda query, keys, values, *_, **__: query + (keys + values).amax()
    )
    unit, stream = llama.rl.network.units[Site("attention", 0)], torch.randn(8, 32)
    pool = Pool(*(torch.zeros(1, 2, 1000 * PAGE, 8) for _ in range(2)))
    pages, counts, slots = np.zeros((8, 1), np.int32), np.ones(8, np.int32), np.arange(8, dtype=np.int32)
    layout = Layout(pages, counts, slots, slots, np.zeros(1000, np.int32)).as_buffers(stream.device)
    given = (unit, stream, unit.rotation(stream, Positions(torch.arange(8))), pool, layout)
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=fixed_step.COMPILED_VERSIONS):
        fixed_step._compiled(fixed_step._attention)(*given)
        with torch.profiler.profile(profile_memory=True) as profile:
            fixed_step._compiled(fixed_step._attention)(*given)
    largest_allocation = max(event.nbytes() for event in profile.profiler.kineto_results.events())
    assert 0 < largest_allocation < pool.keys.nbytes / 10


@pytest.mark.compiled
def test_the_last_few_rows_are_compiled_for_a_static_batch(llama, draw, monkeypatch):
    """On CUDA, torch then takes FlexAttention's decoding kernel."""
    rows = []

    def backend(graph, _):
        (query,) = (node.args[0] for node in graph.graph.nodes if "flex_attention" in str(node.target))
        rows.append(query.meta["example_value"].shape[0])
        return graph.forward

    torch._dynamo.reset()
    compiled = {
        function: torch.compile(function, backend=backend, fullgraph=True)
        for function in (fixed_step._attention, fixed_step._attention_of_few_rows)
    }
    monkeypatch.setattr(fixed_step, "_compiled", lambda function: compiled.get(function, function))
    draw("compiled", llama.rl, endless(llama)[:1], SHORT)
    assert [type(count) for count in rows] == [torch.SymInt, int] and rows[1] == fixed_step.FEW_ROWS


@pytest.mark.gpu
@pytest.mark.parametrize("family", CONFIGS)
def test_so_it_does_as_a_cuda_graph(pair_of, family, draw):
    assert_every_edit_draws_the_same(pair_of(family, "cuda", wide=True), draw, LONG)


def test_rows_that_wait_and_are_computed_again_draw_the_same_over_many_pages(pair, draw, stand_in):
    plain = draw("plain", pair.rl, endless(pair)[:2], LONG)
    with memory_budget(4e-4):
        assert_same(draw("compiled", pair.rl, endless(pair)[:2], LONG), plain)
    assert list(step_choice._agreed.values()) == [step_choice.TRIAL_STEPS] * 2  # The few rows have their own trial.


def test_an_unedited_checkpoints_buffers_serve_its_next_calls_and_go_with_it(llama, draw, stand_in):
    model = load_checkpoint(llama.rl.name)
    calls = [(endless(llama), LONG), (endless(llama)[2:], SHORT), (endless(llama)[:1], LONG)]
    expected = [draw("plain", model, *call) for call in calls]
    assert_same(draw("compiled", model, *calls[0]), expected[0])
    graphs = dict(fixed_step._workspaces[model].graphs)
    draw("compiled", model, *calls[1], edits=EDITS["weight blend"](llama.base))
    for call, plain in zip(calls[1:], expected[1:], strict=True):
        assert_same(draw("compiled", model, *call), plain)
    assert graphs and all(fixed_step._workspaces[model].graphs[key] is graph for key, graph in graphs.items())

    weight = next(model.model.parameters())
    weight.data = weight.data.clone()
    draw("compiled", model, *calls[1])
    assert not any(fixed_step._workspaces[model].graphs.get(key) is graph for key, graph in graphs.items())
    workspace = weakref.ref(fixed_step._workspaces[model])
    del model
    gc.collect()
    assert workspace() is None


def test_a_large_cache_does_not_outlast_its_call(llama, draw, stand_in, monkeypatch):
    monkeypatch.setattr(fixed_step, "MOST_KEPT_BYTES", 1000)
    draw("compiled", llama.rl, endless(llama), SHORT)
    assert llama.rl not in fixed_step._workspaces


@pytest.mark.parametrize(("scale", "said"), [(0.5, "differs from the usual one"), (None, "failed (TypeError")])
def test_a_faulty_kernel_for_few_rows_gives_way_to_the_usual_one(
    llama, draw, stand_in, monkeypatch, capsys, scale, said
):
    monkeypatch.setattr(fixed_step, "_attention_of_few_rows", lambda *given: fixed_step._attention(*given) * scale)
    assert_same(*(draw(step, llama.rl, endless(llama)[:1], LONG) for step in ("compiled", "plain")))
    assert capsys.readouterr().err.count(said) == 1
    assert list(step_choice._agreed.values()) == [step_choice.TRIAL_STEPS]


def test_it_records_what_the_plain_step_records(llama, draw, stand_in):
    record = Record([Site("residual", 1), Site("head", 2, 1), Site("mlp", 0), Site("unembedding")])
    ours, theirs = (draw(step, llama.rl, llama.prompts, SHORT, record=record) for step in ("compiled", "plain"))
    torch.testing.assert_close([a.recorded for a in ours], [b.recorded for b in theirs], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", EDITS)
def test_nothing_in_it_waits_for_the_device_or_copies_to_it(llama, draw, monkeypatch, name):
    """Either would stop a CUDA graph from being recorded."""
    monkeypatch.setattr(fixed_step, "_compiled", lambda function: function)
    monkeypatch.setattr(fixed_step, "flex_attention", lambda query, *_, **__: query)
    monkeypatch.setattr(step_choice, "TRIAL_STEPS", 0)
    called, make = set(), fixed_step._FusedPass

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            called.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    def tried_and_then_watched(*given):
        make(*given)
        with Watching():
            return make(*given)

    monkeypatch.setattr(fixed_step, "_FusedPass", tried_and_then_watched)
    draw("compiled", llama.rl, endless(llama), SHORT, edits=EDITS[name](llama.base))
    assert "mm" in called
    assert not called & {"nonzero", "_local_scalar_dense", "is_nonzero", "lift_fresh", "masked_select", "equal"}


@pytest.mark.parametrize(("fault", "said"), [("wrong", "differs from the plain one"), ("late", "failed (OSError: no")])
def test_a_faulty_step_gives_way_once_with_a_note_and_changes_no_token(
    llama, draw, stand_in, monkeypatch, capsys, fault, said
):
    calls = []

    def faulty(*given, **named):
        calls.append(1)
        if len(calls) > 3 * (step_choice.TRIAL_STEPS + 5):
            raise OSError("no compiler")
        return listed_pages_only(*given, **named) * (1 if fault == "late" else 0.5)

    monkeypatch.setattr(fixed_step, "flex_attention", faulty)
    plain = draw("plain", llama.rl, endless(llama), LONG)
    for _ in range(2):
        assert_same(draw("compiled", llama.rl, endless(llama), LONG), plain)
    assert capsys.readouterr().err.count(said) == 1


def test_a_hook_takes_the_plain_step_and_an_unknown_step_is_refused(llama, draw):
    draw("compiled", llama.rl, llama.prompts, SHORT, edits=[Hook(lambda own, _: 2 * own, [Site("mlp", 1)])])
    assert not step_choice._agreed and not step_choice._failed
    with pytest.raises(InputError, match="may be 'plain' or 'compiled'"):
        draw("fast", llama.rl, llama.prompts, SHORT)


def test_batches_have_few_sizes_and_little_padding():
    sizes = {count: fixed_step.batch_size(count, 8) for count in range(1, 1025)}
    assert all(count <= size < max(count + 8, 1.13 * count) for count, size in sizes.items())
    assert len(set(sizes.values())) <= 40


@pytest.mark.parametrize("step", ["plain", "compiled"])
def test_once_all_rows_are_past_the_entrance_only_one_checkpoints_modules_run(llama, draw, stand_in, monkeypatch, step):
    """Block 0 is the base's up to the entrance, and block 1 after it."""
    monkeypatch.setattr(step_choice, "TRIAL_STEPS", 0)
    gates = torch.zeros(len(llama.prompts), 4, len(ROLES))
    gates[:, :2, ROLES.index(Role.PREAMBLE)] = gates[:, 2:, [role not in EARLY_ROLES for role in ROLES]] = 1
    reading = WholeText(lambda text: Role.OTHER if len(text) > 3 else Role.PREAMBLE)
    drawn, runs = {}, {}
    for settles in (True, False):
        if not settles:
            monkeypatch.setattr(WholeText, "is_past_entrance", False)
        prompts, counts = [dataclasses.replace(prompt, reading=reading) for prompt in endless(llama)], Counter()
        with ExitStack() as hooks:
            for place in itertools.product(("base", "rl"), (0, 1)):
                projection = getattr(llama, place[0]).model.model.layers[place[1]].self_attn.q_proj
                hooks.enter_context(projection.register_forward_hook(lambda *_, at=place, to=counts: to.update([at])))
            edits = [Gates(llama.base, branches([0, 1]), gates)]
            drawn[settles], runs[settles] = draw(step, llama.rl, prompts, LONG, edits=edits), counts
    assert_same(drawn[True], drawn[False])
    assert set(runs[False].values()) == {LONG.max_new_tokens} == {runs[True]["rl", 0], runs[True]["base", 1]}
    assert runs[True]["base", 0] == runs[True]["rl", 1] < 10


def test_in_half_precision_a_step_may_differ_by_what_rounding_explains_and_no_more(
    pair_of, draw, stand_in, monkeypatch
):
    pair = pair_of("llama", dtype="bfloat16")
    monkeypatch.setitem(step_choice.TOLERANCES, 2, 0)
    draw("compiled", pair.rl, endless(pair), LONG)
    assert step_choice._agreed and not step_choice._failed
    step_choice._agreed.clear()
    monkeypatch.setattr(fixed_step, "flex_attention", lambda *given, **named: listed_pages_only(*given, **named) / 2)
    draw("compiled", pair.rl, endless(pair), LONG)
    assert step_choice._failed
