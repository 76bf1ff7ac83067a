"""oneDNN's linear layers give what torch's do."""

import numpy as np
import pytest
import tiny
import torch

import entrance_lens as el
from entrance_lens.engine.slopes import PointOnPath, Written
from entrance_lens.hooks import Sampling, as_prompt, sample
from entrance_lens.models import cpu_linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text"])
def test_samples_and_slopes_are_those_of_plain_layers_and_the_users_model_is_left_alone(family, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    models = [tiny.random_model(family, seed) for seed in (0, 1)]
    sampling = Sampling(max_new_tokens=6)
    found = []
    for least in (10**9, 1):
        monkeypatch.setattr(cpu_linear, "LEAST_WEIGHTS", least)
        base, rl = (el.load_checkpoint(model, tokenizer=tiny.byte_tokenizer()) for model in models)
        assert isinstance(rl.model.lm_head, cpu_linear._OneDnnLinear) == (least == 1)
        prompt = as_prompt("1 + 2", rl)
        point = PointOnPath(rl, base, 0.5)
        ((drawn,),) = sample(rl, [prompt], 1, sampling, edits=point.edits(1))
        (slopes,) = point.slopes_of_samples([Written(prompt, drawn.ids)], sampling)
        found.append(np.concatenate([drawn.logprobs, slopes.by_role.ravel(), slopes.by_head.ravel()]))
    np.testing.assert_allclose(*found, atol=1e-5)
    assert type(models[1].lm_head) is torch.nn.Linear


def test_a_layer_that_trains_gets_its_gradient():
    layer = cpu_linear._OneDnnLinear(4, 3)
    layer(torch.ones(2, 4)).sum().backward()
    torch.testing.assert_close(layer.weight.grad, torch.full((3, 4), 2.0))


@pytest.mark.parametrize("is_contiguous", [True, False])
@pytest.mark.parametrize(("pages", "rows"), [(1, 1), (5, 1), (5, 3)])
def test_many_small_products_are_the_plain_ones(pages, rows, is_contiguous):
    generator = torch.Generator().manual_seed(0)
    given = torch.randn(pages, 2, rows, 8, generator=generator)
    matrices = torch.randn(pages, 2, 8, 32, generator=generator)[..., : 32 if is_contiguous else 20]
    torch.testing.assert_close(cpu_linear.many_small_products(given, matrices), given @ matrices)
