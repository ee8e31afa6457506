import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from fastvar.ops.augment import augment_frames, build_color_table
from fastvar.ops.core import extension
from fastvar.video.frame_batch import IDENTITY_COLOR_MATRIX, get_yuv_to_rgb_matrix

IDENTITY_TABLE = build_color_table(IDENTITY_COLOR_MATRIX, (0,), (1,))


@pytest.fixture(autouse=True, params=extension.load_library().list_cpu_targets())
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(extension, "get_cpu_target", lambda: request.param)


def make_noise(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape, np.uint8)


def resize_with_torch(plane, size):
    values = torch.from_numpy(plane).double().permute(0, 3, 1, 2)
    return interpolate(values, size, mode="bilinear", antialias=True).permute(0, 2, 3, 1)


def make_nan_tensor(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


@pytest.mark.parametrize(
    ("source", "size"),
    [((48, 64), (45, 59)), ((20, 30), (67, 48)), ((270, 480), (32, 33)), ((2, 3), (5, 17)), ((1, 1), (2, 2))],
)
@pytest.mark.parametrize("channels", [2, 3])
def test_resize_matches_torch_on_interleaved_planes(source, size, channels):
    plane, out = make_noise(3, *source, channels), make_nan_tensor(4, *size, channels)
    augment_frames([plane], [2, 0, 0, 1], (0, 0, source[1], source[0]), IDENTITY_TABLE[:channels], out)
    torch.testing.assert_close(out.double(), resize_with_torch(plane, size)[[2, 0, 0, 1]], atol=0.05, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.02), (torch.float16, 3e-3)])
@pytest.mark.parametrize("chroma", [(24, 32), (48, 32), (48, 64)])
def test_yuv_is_converted_clipped_and_normalized(chroma, dtype, tolerance):
    planes = make_noise(2, 48, 64, 1), make_noise(2, *chroma, 1), 255 - make_noise(2, *chroma, 1)[::-1]
    color, mean, std = get_yuv_to_rgb_matrix(1, False), torch.tensor([120, 110, 100]), torch.tensor([50, 60, 70])
    out = make_nan_tensor(2, 40, 50, 3, dtype=dtype)
    augment_frames(planes, [0, 1], (0, 0, 64, 48), build_color_table(color, mean.tolist(), std.tolist()), out)
    yuv, matrix = torch.cat([resize_with_torch(plane, (40, 50)) for plane in planes], 3), torch.tensor(color).double()
    expected = ((yuv @ matrix[:, :3].T + matrix[:, 3]).clamp(0, 255) - mean) / std
    torch.testing.assert_close(out.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("box", "flips"), [((5, 3, 40, 23), []), ((40, 3, 5, 23), [2]), ((5, 23, 40, 3), [1]), ((40, 23, 5, 3), [1, 2])]
)
def test_integer_box_crops_exactly_into_any_strides(box, flips):
    plane, backing_tensor = make_noise(1, 30, 50, 3), make_nan_tensor(1, 35, 20, 5)
    for out in (make_nan_tensor(1, 20, 35, 3), backing_tensor.transpose(1, 2)[..., 1:4]):
        augment_frames([plane], [0], box, IDENTITY_TABLE, out)
        assert torch.equal(out, torch.from_numpy(plane)[:, 3:23, 5:40].flip(flips).float())
    assert backing_tensor[..., ::4].isnan().all()


def test_augment_frames_rejects_out_of_bounds_arguments():
    with pytest.raises(ValueError, match="frame_indices must hold"):
        augment_frames([make_noise(1, 4, 4, 3)], [1], (0, 0, 4, 4), IDENTITY_TABLE, make_nan_tensor(1, 2, 2, 3))
    with pytest.raises(ValueError, match="three channels"):
        augment_frames([make_noise(1, 4, 4, 4)], [0], (0, 0, 4, 4), IDENTITY_TABLE, make_nan_tensor(1, 2, 2, 3))
