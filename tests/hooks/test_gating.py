"""Gates whose backward pass skips an idle module, against a plain mix."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from entrance_lens.engine import forward
from entrance_lens.engine.gating import gated
from entrance_lens.hooks import Sampling
from entrance_lens.probes.layers.attribution import gate_gradients
from entrance_lens.probes.layers.metrics import PASS_AT_1


def plain(own, theirs, gate):
    return torch.lerp(own, theirs, gate[:, None])


@pytest.mark.parametrize(("level", "skips"), [(0.0, True), (0.5, False), (1.0, True)])
def test_the_ends_of_the_path_have_the_same_gradients_for_less_work(llama, monkeypatch, level, skips):
    def gradients_and_work():
        with FlopCounterMode(display=False) as counter:
            found = gate_gradients(llama.base, llama.rl, llama.cases[:1], np.array([[level]]), [PASS_AT_1], Sampling())
        return found, counter.get_total_flops()

    found, work = gradients_and_work()
    monkeypatch.setattr(forward, "gated", plain)
    expected, all_work = gradients_and_work()
    np.testing.assert_allclose(found, expected, atol=1e-6 * np.abs(expected).max())
    assert expected.any()
    assert work < 0.8 * all_work if skips else work == all_work


@pytest.mark.parametrize("level", [0.0, 1.0])
def test_second_derivatives_pass_through_an_idle_module(level):
    def hessian(mix):
        def two_sites(gates):
            stream = torch.tensor([[0.3, -0.7]])
            for gate in gates:
                stream = mix(stream.sin(), stream.exp(), gate[None])
            return stream.sum()

        return torch.autograd.functional.hessian(two_sites, torch.full((2,), level))

    torch.testing.assert_close(hessian(gated), hessian(plain))
    assert hessian(plain)[0, 1].abs() > 0.01
