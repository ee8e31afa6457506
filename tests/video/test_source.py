"""Random access to frames matches a sequential decode."""

import csv
import os
from fractions import Fraction
from random import Random

import av
import numpy as np
import pytest
import torch
from PIL import Image

import fastvar
from fastvar.config.data import DataConfig
from fastvar.data.loader import read_test_clips
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Sample
from fastvar.utils.errors import UserError, VideoError
from fastvar.video import file_source, native_decoder
from fastvar.video.factory import open_video
from fastvar.video.frame_batch import allocate_planes
from fastvar.video.native_decoder import decode_file_frames
from fastvar.video.source import ArraySource
from tests.videos import decode_all_frames, make_moving_frames, write_video

IDENTITY_NORMALIZATION = Normalization((0.0,), (1.0,))
SMALL_CONFIG = DataConfig(segments=5, resize=(40, 30), crop=24, test_views=10)
OPEN_GOP_OPTIONS = {"x264-params": "open-gop=1:keyint=12:bframes=3:b-adapt=0:scenecut=0"}
ENCODER_SETTINGS = {
    "mpeg4.avi": {"g": 12},
    "mpeg4-b.avi": {"g": 12, "bf": 2},
    "mpeg4.mp4": {"codec": "mpeg4", "g": 12, "bf": 2},
    "h264.mp4": {"g": 12},
    "h264.avi": {"codec": "libx264", "g": 12},
    "open.mp4": OPEN_GOP_OPTIONS,
    "open.mkv": OPEN_GOP_OPTIONS,
    "refresh.mp4": {"x264-params": "intra-refresh=1:keyint=12"},
    "h264.ts": {"g": 12},
    "h264.flv": {"g": 12},
    "raw.h264": {"g": 12},
    "mpeg2.mpg": {"g": 12, "bf": 2},
    "hevc.mp4": {"codec": "libx265", "g": 12},
    "vp9.webm": {"g": 12},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj422p"},
    "ten-bit.mp4": {"pix_fmt": "yuv420p10le", "g": 12},
    "gray.mkv": {"codec": "ffv1", "pix_fmt": "gray"},
    "odd.webm": {"size": (121, 81), "g": 12},
    "bottom-up.avi": {"codec": "rawvideo", "pix_fmt": "bgr24"},
    "palette.gif": {"codec": "gif", "pix_fmt": "rgb8"},
}


def assert_clips_match(video, frames, tolerance=3, config=SMALL_CONFIG):
    """Compare the clips of `video`, decoded as YUV planes, with those of the RGB `frames`."""
    difference = read_test_clips(video, config, IDENTITY_NORMALIZATION) - read_test_clips(
        ArraySource(frames), config, IDENTITY_NORMALIZATION
    )
    assert difference.abs().mean((2, 3, 4)).max() < tolerance


@pytest.mark.parametrize("name", ENCODER_SETTINGS)
def test_read_frames_matches_sequential_decode(tmp_path, name):
    path = write_video(tmp_path / name, 60, **ENCODER_SETTINGS[name])
    expected, random = decode_all_frames(path), Random(0)
    assert len(expected) == 60
    assert np.array_equal(fastvar.read_frames(path), expected)
    for indices in ([59], [], [47, 11, 47, 0], *(random.choices(range(60), k=3) for _ in range(6))):
        assert np.array_equal(fastvar.read_frames(path, indices), expected[indices])
    video = open_video(Sample(path))
    assert not video.warning
    assert np.allclose(np.diff(video.timestamps), 0.04, atol=1e-3)
    assert_clips_match(video, expected)


@pytest.mark.parametrize("name", ["mpeg4.avi", "mpeg4-b.avi", "h264.mp4", "open.mkv", "hevc.mp4", "vp9.webm"])
def test_native_decoder_matches_pyav_on_common_formats(tmp_path, name):
    """It fails, among other causes, when a new PyAV brings an FFmpeg whose structures have not been checked."""
    video = open_video(Sample(write_video(tmp_path / name, 60, **ENCODER_SETTINGS[name])))
    for indices in ([0], [59], [10, 11, 12, 35, 36], range(60)):
        planes = allocate_planes(len(indices), 64, 48, "yuv420p")
        assert decode_file_frames(video.path, video.frame_index, np.array(indices), planes)
        expected = [frame.to_ndarray().ravel() for frame in video._iter_av_frames(np.array(indices))]
        assert np.array_equal(np.hstack([plane.reshape(len(indices), -1) for plane in planes]), expected)


def test_clips_decode_without_the_private_module_of_pyav(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4")
    monkeypatch.delattr(av, "_bundle")
    monkeypatch.setattr(native_decoder, "_load_function_addresses", native_decoder._load_function_addresses.__wrapped__)
    assert_clips_match(open_video(Sample(path)), decode_all_frames(path))


@pytest.mark.parametrize("name", ["h264.mp4", "open.mkv", "h264.ts", "mpeg2.mpg"])
def test_read_frames_decodes_only_the_required_gop(tmp_path, monkeypatch, name):
    video, decoded = open_video(Sample(write_video(tmp_path / name, 200, **ENCODER_SETTINGS[name]))), []
    decode_packets = file_source._decode_packets
    monkeypatch.setattr(file_source, "_decode_packets", lambda *a: (decoded.append(0) or f for f in decode_packets(*a)))
    video.read_frames([190])
    assert len(decoded) < 30


def test_timestamps_follow_the_container(tmp_path):
    timestamps = [50, 52, 53, 54, 60, 61, 90]
    path = write_video(tmp_path / "late.mkv", len(timestamps), timestamps=timestamps)
    assert [time for time, _ in open_video(Sample(path)).iter_frames()] == pytest.approx(
        [(s - 50) / 25 for s in timestamps]
    )
    sliced = open_video(Sample(path, seconds=(0.12, 0.44)))
    assert np.array_equal(sliced.read_frames(), decode_all_frames(path)[2:5])
    assert sliced.cache_key != sliced.full_video.cache_key
    with pytest.raises(VideoError, match="no frame from 5 s to 6 s"):
        open_video(Sample(path, seconds=(5, 6)))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_read_frames_applies_the_display_matrix(tmp_path, degrees, mirrored):
    path = write_video(tmp_path / "phone.mp4", 5, prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    upright = np.rot90(decode_all_frames(path), degrees // 90, axes=(1, 2))
    upright = upright[:, :, ::-1] if mirrored else upright
    assert np.array_equal(fastvar.read_frames(path), upright)
    assert_clips_match(open_video(Sample(path)), upright.copy())


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("space", "red", "blue"), [(6, 0.299, 0.114), (1, 0.2126, 0.0722), (9, 0.2627, 0.0593)])
def test_read_frames_applies_color_tags(tmp_path, space, red, blue, full_range):
    color = np.array([200, 40, 90])
    luma = color @ [red, 1 - red - blue, blue]
    yuv = np.array([luma, (color[2] - luma) / (2 - 2 * blue), (color[0] - luma) / (2 - 2 * red)])
    yuv = yuv + np.array([0, 128, 128]) if full_range else yuv * [219, 224, 224] / 255 + [16, 128, 128]
    planes = np.repeat(yuv.round().astype(np.uint8), [1024, 256, 256]).reshape(48, 32)
    with av.open(tmp_path / "color.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=25, width=32, height=32, options={"crf": "1"})
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        for target in (stream.codec_context, frame):
            target.colorspace, target.color_range = space, 1 + full_range
        container.mux([*stream.encode(frame), *stream.encode()])
    video = open_video(Sample(tmp_path / "color.mp4"))
    assert np.abs(video.read_frames().numpy() - color).max() <= 3
    assert_clips_match(video, np.tile(color.astype(np.uint8), (1, 32, 32, 1)), tolerance=1)


def test_aspect_ratio_includes_pixel_aspect(tmp_path):
    def set_wide_pixels(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert open_video(
        Sample(write_video(tmp_path / "wide.mp4", prepare=set_wide_pixels))
    ).aspect_ratio == pytest.approx(2)


def test_read_frames_keeps_initial_size_after_resolution_change(tmp_path):
    parts = [write_video(tmp_path / f"{n}.h264", 20, size=size) for n, size in enumerate([(64, 48), (128, 96)])]
    path = tmp_path / "joined.h264"
    path.write_bytes(b"".join(sliced.read_bytes() for sliced in parts))
    frames = fastvar.read_frames(path)
    assert frames.shape == (40, 48, 64, 3)
    assert torch.equal(fastvar.read_frames(path, [33, 2]), frames[[33, 2]])
    assert (
        np.abs(frames[20:].numpy() - decode_all_frames(parts[1]).reshape(20, 48, 2, 64, 2, 3).mean((2, 4))).mean() < 4
    )


def test_windows_match_slices_and_decode_once(tmp_path, monkeypatch):
    video = open_video(Sample(write_video(tmp_path / "a.mp4", 40)))
    requests = [(first, first + 16, [1, 5, 9, 13]) for first in range(0, 25, 4)]
    expected = [video.slice_frames(first, stop).decode_frames(indices).planes[1] for first, stop, indices in requests]
    opened_paths, open_stream = [], file_source.open_container_stream
    monkeypatch.setattr(
        file_source, "open_container_stream", lambda path: opened_paths.append(path) or open_stream(path)
    )
    assert np.array_equal(
        [window.decode_frames([1, 5, 9, 13]).planes[1] for window in video.iter_windows(requests)], expected
    )
    assert len(opened_paths) == 1


def test_frame_directory_sorts_numerically_and_ignores_flow(tmp_path):
    frames = make_moving_frames(12)
    for index, frame in enumerate(frames, 1):
        Image.fromarray(frame).save(tmp_path / f"img_{index}.png")
        for name in (f"flow_x_{index}.png", f"y_{index}.png", f"flow_x_p2_{index}.png", f"._img_{index}.png"):
            Image.fromarray(frame[..., 0]).save(tmp_path / name)
    assert np.array_equal(fastvar.read_frames(tmp_path), frames)
    key = open_video(Sample(tmp_path)).cache_key
    (tmp_path / "img_3.png").write_bytes(b"broken")
    assert open_video(Sample(tmp_path)).cache_key != key
    with pytest.raises(VideoError, match=r"img_3\.png is not a readable image"):
        fastvar.read_frames(tmp_path)


@pytest.mark.parametrize(("settings", "planes"), [({}, 3), ({"progressive": True}, 3), ({"subsampling": 0}, 1)])
def test_decode_frames_returns_yuv_for_420_jpegs(tmp_path, settings, planes):
    for index, frame in enumerate(make_moving_frames(7, (121, 81))):
        Image.fromarray(frame).save(tmp_path / f"{index}.jpg", **settings)
    video = open_video(Sample(tmp_path, frames=(2, 7)))
    assert len(video.decode_frames([0, 4]).planes) == planes
    assert_clips_match(video, video.read_frames())
    os.truncate(tmp_path / "6.jpg", 900)
    with pytest.raises(VideoError, match=r"6\.jpg is not a readable image"):
        video.decode_frames([0, 4])


@pytest.mark.parametrize(
    "name", ["http:a.avi", "concat:a|b.avi", "pipe:0.avi", "-é %03d.avi", os.fsdecode(b"\xff.avi")], ids=ascii
)
def test_open_video_treats_any_name_as_a_local_file(tmp_path, monkeypatch, name):
    expected = decode_all_frames(write_video(tmp_path / "plain.avi"))
    (tmp_path / "plain.avi").rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert np.array_equal(fastvar.read_frames(name), expected)
    assert_clips_match(open_video(Sample(tmp_path / name)), expected)


def test_source_rejects_invalid_indices_and_arrays(tmp_path):
    path = write_video(tmp_path / "a.avi")
    for index in (12, -1):
        with pytest.raises(VideoError, match=f"frame index {index} is out of range: expected 0 <= index < 12"):
            fastvar.read_frames(path, [0, index])
    with pytest.raises(UserError, match="uint8 RGB"):
        ArraySource(np.zeros((2, 3, 8, 8), np.uint8))


@pytest.mark.slow
def test_real_files_match_sequential_decode(real_data):
    with (real_data / "PROBE.tsv").open() as table:
        rows = [row for row in csv.DictReader(table, delimiter="\t") if not row["error"]]
    random = Random(0)
    for row in rows:
        path = real_data / row["path"]
        expected = np.rot90(decode_all_frames(path), int(row["rotation"]) // 90, axes=(1, 2))
        video = open_video(Sample(path))
        assert len(video) == int(row["decoded_frames"]), path
        for indices in (random.choices(range(len(video)), k=8), [len(video) - 1], [random.randrange(len(video))]):
            assert np.array_equal(video.read_frames(indices), expected[indices]), path
        if video.height >= 240:  # in the smaller test cards, hard color edges show how chroma was interpolated
            assert_clips_match(video, np.ascontiguousarray(expected), config=DataConfig(segments=3))


def test_native_decoder_reads_real_packed_b_frames(real_data):
    for path in [real_data / "formats/mmaction2/test.avi", *sorted(real_data.glob("hmdb51/wave/*.avi"))]:
        video = open_video(Sample(path))
        assert np.array_equal(video.read_frames([40, 2, 3]), decode_all_frames(path)[[40, 2, 3]])
        for index in range(20, 26):
            planes = allocate_planes(1, video.width, video.height, "yuv420p")
            assert decode_file_frames(path, video.frame_index, np.array([index]), planes)
