"""The default recipe's flow stacks, once solved, against the same batches rendered by PyTorch operators."""

from itertools import count

import pytest
import torch

from benchmarks.conftest import DTYPE_PARAMETERS
from benchmarks.timing import DEVICE, ON_GPU, format_dtype
from fastvar.data.loader import ClipLoader
from fastvar.models.backbones.base import Backbone
from fastvar.ops.flow.flow_render import RENDER_FLOW
from fastvar.optical_flow.store import release_prepared_flow
from fastvar.recipes.config import load_config
from fastvar.structures.samples import Dataset, Sample
from fastvar.training.cache_warmup import warm_cache

VIDEO_COUNT, STACK_COUNT, BATCH_SIZE = 8, 256, 32


@pytest.fixture(scope="module")
def solved_samples(small_videos):
    """A name, the default flow stream's data config, and one epoch of samples whose flow is in memory."""
    name, paths = small_videos
    config = load_config("default").streams["flow"].data
    samples = [Sample(path, 0) for path in paths[:: max(1, len(paths) // VIDEO_COUNT)][:VIDEO_COUNT]]
    warm_cache(Dataset([], samples, [], []), config, DEVICE, retain=True)
    yield name, config, samples * (STACK_COUNT // len(samples))
    release_prepared_flow()


@pytest.mark.parametrize("dtype", DTYPE_PARAMETERS, ids=str)
def test_stacks_from_memory(compare, solved_samples, one_thread, dtype, monkeypatch):
    name, config, samples = solved_samples
    options = {"training": True, "batch_size": BATCH_SIZE, "device": DEVICE, "dtype": dtype}
    loader, baseline = (ClipLoader(samples, config, Backbone.flow_normalization, **options) for _ in range(2))
    with monkeypatch.context() as patch:  # a loader chooses its renderer at its first batch
        accepts = type(RENDER_FLOW).can_use_kernel
        patch.setattr(type(RENDER_FLOW), "can_use_kernel", lambda op, *x: op is not RENDER_FLOW and accepts(op, *x))
        expected = next(baseline.iterate_epoch(0)).clips
    torch.testing.assert_close(next(loader.iterate_epoch(0)).clips, expected, atol=2e-3, rtol=1e-2)
    epochs = count(1)

    def render_epoch(source):
        assert sum(len(batch.clips) for batch in source.iterate_epoch(next(epochs))) == len(samples)

    compare(
        f"default flow stacks of {name}, {format_dtype(dtype)}" + ("" if ON_GPU else ", one core"),
        fastvar=lambda: render_epoch(loader),
        vanilla=lambda: render_epoch(baseline),
        items=(len(samples), "stacks"),
        per_core=not ON_GPU,
        rounds=3,
    )
