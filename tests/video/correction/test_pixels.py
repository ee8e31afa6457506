"""Interlacing, narrow ranges and unusual color matrices."""

import av
import numpy as np
import pytest
from PIL import Image

import fastvar
from fastvar.config.data import DataConfig
from fastvar.data.transcode_cache import TranscodedVideo
from fastvar.optical_flow.gray_frames import read_gray_frames
from fastvar.structures.samples import Sample
from fastvar.video.factory import open_video
from fastvar.video.index_cache import get_file_cache_key
from fastvar.video.nvdec_format import has_nvdec_format
from tests.video.test_source import assert_clips_match
from tests.videos import decode_all_frames, make_moving_frames, write_video


def write_raw_frames(path, arrays, array_format, codec="ffv1", pixel_format=None, options=None, **tags):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=25, options=options or {})
        frames = [av.VideoFrame.from_ndarray(array, array_format) for array in arrays]
        stream.cctx.width, stream.cctx.height = frames[0].width, frames[0].height
        stream.cctx.pix_fmt = pixel_format or array_format
        for frame in frames:
            for name, value in tags.items():
                setattr(stream.codec_context, name, value)
                setattr(frame, name, value)
        container.mux([packet for frame in [*frames, None] for packet in stream.encode(frame)])
    return path


def make_thermal_frames(base=3900, contrast=180, dtype=np.uint16):
    """8 frames of a warm figure that moves right and leaves, with noise, defective pixels and a border of zeros."""
    frames = np.random.default_rng(0).normal(base, contrast / 45, (8, 48, 64))
    for index, frame in enumerate(frames[:6]):
        frame[10:30, 4 + 2 * index : 30 + 2 * index] += contrast
    frames[:, 40, 40], frames[:, 44, 20], frames[:, :, 60:] = min(65535, 4 * base), 1, 0
    return frames.astype(dtype)


def assert_figure_is_visible(path):
    frames = fastvar.read_frames(path).numpy()
    assert frames[:6, 10:30, 16:30].min() > 200
    assert 0 < frames[:, :8, :56].mean((1, 2, 3)).min() <= frames[:, :8, :56].max() < 50  # one mapping for all frames
    clip = open_video(Sample(path, frames=(6, 8)))
    assert np.array_equal(clip.read_frames(), frames[6:])
    assert np.abs(read_gray_frames(clip, [0, 1], (64, 48), "luma") - frames[6:, ..., 0].astype(int)).max() <= 1
    assert_clips_match(TranscodedVideo(open_video(Sample(path)), DataConfig()), frames)


@pytest.mark.parametrize(
    ("suffix", "settings"),
    [
        ("png", {}),
        ("png", {"base": 29_500}),
        ("tif", {}),
        ("pgm", {}),
        ("tif", {"base": 21, "contrast": 15, "dtype": np.float32}),
    ],
)
def test_narrow_range_images_keep_their_signal(tmp_path, suffix, settings):
    for index, frame in enumerate(make_thermal_frames(**settings)):
        Image.fromarray(frame).save(tmp_path / f"{index}.{suffix}")
    assert_figure_is_visible(tmp_path)


@pytest.mark.parametrize("codec", ["png", "tiff"])
def test_narrow_range_color_images_keep_their_signal(tmp_path, codec):
    frames = make_thermal_frames()[..., None].repeat(3, -1)
    write_raw_frames(tmp_path / f"%d.{codec}", frames, "rgb48le", codec, "rgb48be" if codec == "png" else None)
    assert_figure_is_visible(tmp_path)


@pytest.mark.parametrize("pixel_format", ["gray16le", "gray12le", "gbrp16le"])
def test_narrow_range_file_keeps_its_signal(tmp_path, pixel_format):
    path = write_raw_frames(tmp_path / "a.mkv", make_thermal_frames(8000, 900), "gray16le", pixel_format=pixel_format)
    assert_figure_is_visible(path)
    assert open_video(Sample(path)).cache_key != get_file_cache_key(path)


def test_ordinary_video_of_more_than_8_bits_is_not_stretched(tmp_path):
    frames = make_moving_frames(4)
    dark = write_video(tmp_path / "dark.mp4", frames // 16, pix_fmt="yuv420p10le")
    gray = write_video(tmp_path / "gray.mkv", frames, codec="ffv1", pix_fmt="gray16le")
    for path in (dark, gray):
        assert np.array_equal(fastvar.read_frames(path), decode_all_frames(path))
    samples = frames[..., 0].astype(np.uint16) * 256 + 200
    for index, frame in enumerate(samples):
        Image.fromarray(frame).save(tmp_path / f"{index}.png")
    assert np.array_equal(fastvar.read_frames(tmp_path)[..., 0], frames[..., 0])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("h264.mp4", {}),
        ("h264.ts", {}),
        ("ten-bit.mkv", {"pix_fmt": "yuv422p10le"}),
        ("mpeg2.mkv", {"codec": "mpeg2video"}),
    ],
)
def test_interlaced_video_shows_one_field_on_every_path(tmp_path, name, settings):
    fields = make_moving_frames(24, step=(9, 0)).mean(-1, keepdims=True).astype(np.uint8).repeat(3, -1)
    expected, combed = fields[::2], fields[::2].copy()
    combed[:, 1::2] = fields[1::2, 1::2]
    path = write_video(tmp_path / name, combed, flags="+ildct+ilme", g=6, **settings)
    assert np.abs(decode_all_frames(path) - expected.astype(int)).mean() > 8
    video = open_video(Sample(path))
    frames = video.read_frames().numpy()
    assert np.abs(frames - expected.astype(int)).mean() < 2.5
    assert np.array_equal(video.read_frames([9, 2]), frames[[9, 2]])
    assert_clips_match(video, expected)
    assert_clips_match(TranscodedVideo(video, DataConfig()), expected)
    for method in ("luma", "pillow", "opencv"):
        assert np.abs(read_gray_frames(video, range(12), (64, 48), method) - expected[..., 0].astype(int)).mean() < 2.5
    (window,) = video.iter_windows([(0, 12, [3, 8])])
    for buffered, native in zip(window.decode_frames([3, 8]).planes, video.decode_frames([3, 8]).planes, strict=True):
        assert np.array_equal(buffered, native)
    assert not has_nvdec_format(video.frame_index)
    assert video.cache_key != get_file_cache_key(path)


@pytest.mark.parametrize("tag", ["colorspace", "color_trc", "color_primaries"])
def test_every_color_tag_can_be_read(tmp_path, tag):
    planes = np.repeat(np.array([126, 128, 128], np.uint8), 256).reshape(1, 3, 16, 16)
    for value in range(1, 18):
        path = write_raw_frames(tmp_path / f"{value}.mkv", planes, "yuv444p", **{tag: value})
        assert np.abs(fastvar.read_frames(path).numpy() - 128.0).max() <= 2, value


def test_ycgco_gives_the_original_color(tmp_path):
    red, green, blue = color = np.array([200, 40, 88])
    ycgco = np.array([red + 2 * green + blue, 2 * green - red - blue, 2 * red - 2 * blue]) // 4 + [0, 128, 128]
    planes = np.repeat(ycgco.astype(np.uint8), 256).reshape(1, 3, 16, 16)
    path = write_raw_frames(tmp_path / "a.mkv", planes, "yuv444p", colorspace=8, color_range=2)
    assert np.abs(fastvar.read_frames(path).numpy() - color).max() <= 1
