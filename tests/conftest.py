import functools
import gc
import os
from pathlib import Path

import jaxtyping
import pytest
import tiny
import torch
from filelock import FileLock
from hypothesis import settings

from entrance_lens.models.checkpoint import load_checkpoint
from entrance_lens.probes.blends import protocol
from entrance_lens.probes.internals import directions, entrance_readers
from entrance_lens.probes.layer_map import integration, map_steps
from entrance_lens.probes.weights import weight_measure
from entrance_lens.studies import repair_search

collect_ignore = ["standin.py"]  # Importing it changes torch for the whole process.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers finish together."""
    items.sort(
        key=lambda item: (
            item.path.stem not in ("test_runs", "test_validate", "test_device_path"),
            item.path.parent.name not in ("studies", "training"),
        )
    )


def pytest_collection_finish():
    """Otherwise each full collection of garbage walks all that torch and transformers imported."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="module", autouse=True)
def earlier_modules_frozen():
    """Likewise for what earlier tests imported and cached, since every trainer starts with a full collection."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Shapes are checked in the tests of the engine and the probes. In whole studies that would double the time."""
    checked = item.path.parent.name in ("hooks", "probes") and not item.get_closest_marker("unchecked")
    jaxtyping.config.update("jaxtyping_disable", not checked)
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("compiled") and not os.environ.get("JAXTYPING_DISABLE"):
        pytest.skip("takes minutes; `make compiled` runs it")


@pytest.fixture(scope="session")
def pair_of(tmp_path_factory):
    """A family's tiny pair, built once for all workers. A checkpoint's name is its folder."""

    own = tmp_path_factory.getbasetemp()
    shared = own.parent if os.environ.get("PYTEST_XDIST_WORKER") else own

    def folder_of(family, wide):
        folder = shared / (f"wide-{family}" if wide else family)
        with FileLock(folder.with_suffix(".lock")):
            if not (folder / "rl").exists():
                tiny.build_pair(family, folder, wide=wide)
        return folder

    @functools.cache
    def load(family, device="cpu", dtype="float32", *, wide=False):
        names = (folder_of(family, wide) / "base", folder_of(family, wide) / "rl")
        return tiny.Pair(*(load_checkpoint(name, device=device, dtype=dtype) for name in names))

    return load


@pytest.fixture(params=tiny.CONFIGS)
def pair(request, pair_of):
    return pair_of(request.param)


@pytest.fixture
def llama(pair_of):
    return pair_of("llama")


@pytest.fixture
def no_figures(monkeypatch):
    tiny.draw_only(monkeypatch)


@pytest.fixture(scope="module")
def coverage_map_alone():
    """Without the exact map of pass@1, which takes as long again and has tests of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(map_steps, "_with_the_accuracy_map", integration.attribute)
        patch.setattr(map_steps, "_block_swap_steps", lambda batch: ())
        yield


@pytest.fixture(scope="module")
def few_strengths():
    """Every kind of intervention, at fewer strengths. test_runs and the demo have the whole grids."""
    with pytest.MonkeyPatch.context() as patch:
        use_few_strengths(patch)
        yield


def use_few_strengths(patch):
    for name in ("ALPHAS", "LOGIT_MIXES", "HOTTER", "HOTTER_AT_ENTRANCE", "COLDER"):
        patch.setattr(protocol, name, getattr(protocol, name)[-1:])
    patch.setattr(repair_search, "RANKS", (1,))
    for doses in (directions.DIRECTION_COUNTS, weight_measure.RANKS_TRIED, directions.NEURON_COUNTS):
        patch.setitem(doses, False, doses[False][:1])
    patch.setattr(entrance_readers, "MOST_LAYERS", 2)


@pytest.fixture
def tables_of_figures(monkeypatch):
    """Each figure's table is made, and no file is saved."""
    monkeypatch.setattr("entrance_lens.report.writing.save_figure", tiny.unsaved)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside data is absent")
    return folder
