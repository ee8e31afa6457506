import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fastvar.ops.tvl1.frames import quantize_flow, resize_frame

SIZES = st.tuples(st.integers(1, 70), st.integers(1, 70))


def make_noise(size):
    return np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)


@given(SIZES, SIZES)
def test_resizing_is_bilinear_without_antialiasing(source, size):
    image = make_noise(source)
    expected = functional.interpolate(torch.tensor(image).permute(2, 0, 1)[None].double(), size[::-1], mode="bilinear")
    expected = expected[0].permute(1, 2, 0).numpy()
    assert abs(resize_frame(image, size) - expected).max() < 1
    assert abs(resize_frame(image, size, to_gray=True) - expected @ [0.299, 0.587, 0.114]).max() < 1.5


@pytest.mark.parametrize("size", [(340, 256), (160, 120), (101, 77), (320, 240)])
def test_resize_frame_matches_opencv(size):
    cv2, image = pytest.importorskip("cv2"), make_noise((320, 240))
    assert np.array_equal(
        resize_frame(image, size, to_gray=True), cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), size)
    )


@pytest.mark.parametrize("bound", [20, 32, 0.5])
def test_quantize_flow_matches_denseflow(bound):
    flow = torch.linspace(-1.5 * bound, 1.5 * bound, 1000)
    expected = (255 * (flow.double().clamp(-bound, bound) + bound) / (2 * bound)).round()
    assert torch.equal(quantize_flow(flow, bound), expected.byte())
    assert quantize_flow(torch.zeros(1), bound).item() == 128
