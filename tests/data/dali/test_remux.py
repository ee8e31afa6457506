"""The packets that NVDEC is given, decoded here by PyAV."""

import io
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastvar.data.dali import remux
from fastvar.data.dali.bitstream import UnsupportedStreamError, create_parser
from fastvar.data.dali.inputs import compute_color_correction
from fastvar.data.dali.pipeline import BUFFERED_FRAME_COUNT
from fastvar.data.dali.remux import get_track, remux_clip
from fastvar.structures.samples import Sample
from fastvar.video.container import get_plane_bytes
from fastvar.video.factory import open_video
from fastvar.video.frame_batch import BT601, get_yuv_to_rgb_matrix
from fastvar.video.nvdec_format import has_nvdec_format
from tests.videos import write_video

FRAME_COUNT = 40
X264 = "b-adapt=0:scenecut=0:bframes=3"
X265 = "log-level=none:pools=none:scenecut=0"
STREAMS = {
    "h264.mp4": {"x264-params": X264, "colorspace": "bt709"},
    "h264_repeated_headers.mp4": {"x264-params": f"{X264}:repeat-headers=1:aud=1:slices=2"},
    "h264.mkv": {"x264-params": X264},
    "hevc_open_gop.mp4": {"codec": "libx265", "x265-params": X265},
    "hevc_layers.mp4": {"codec": "libx265", "x265-params": f"{X265}:temporal-layers=3:repeat-headers=1"},
    "hevc_10bit.mp4": {"codec": "libx265", "pix_fmt": "yuv420p10le"},
    "mpeg4.avi": {"size": (80, 64)},
    "vp9.webm": {"size": (80, 64)},
}


def create_video(path, frames=FRAME_COUNT, **options):
    return open_video(Sample(write_video(path, frames, **{"size": (72, 56), "g": 10} | options)))


def decode_frames(source):
    with av.open(f"file:{source}" if isinstance(source, Path) else io.BytesIO(source.tobytes())) as container:
        return list(container.decode(video=0))


@pytest.fixture(scope="module", params=STREAMS)
def stream(request, tmp_path_factory):
    video = create_video(tmp_path_factory.mktemp("videos") / request.param, **STREAMS[request.param])
    return video, [get_plane_bytes(frame, 0) for frame in decode_frames(video.path)]


@settings(max_examples=25)
@given(st.sets(st.integers(0, FRAME_COUNT - 1), min_size=1, max_size=8), st.sampled_from([0, 9]))
def test_remuxed_packets_decode_to_the_requested_frames(stream, frame_indices, padding_frame_count):
    video, expected = stream
    assert has_nvdec_format(video.frame_index)
    clip = remux_clip(video, np.array(sorted(frame_indices)), padding_frame_count)
    frames, requested = decode_frames(clip.data), clip.frame_indices.tolist()
    if padding_frame_count:  # the last request needs a packet beyond those that were buffered with the real frames
        assert requested.pop() == len(frames) - 1 > requested[-1] + BUFFERED_FRAME_COUNT
    assert [frame.pts - frames[0].pts for frame in frames] == list(range(len(frames)))  # DALI orders by timestamp
    for frame_index, index in zip(sorted(frame_indices), requested, strict=True):
        height, row_bytes = expected[frame_index].shape
        assert np.array_equal(get_plane_bytes(frames[index], 0)[:height, :row_bytes], expected[frame_index])


@pytest.mark.parametrize("name", ["h264.mp4", "hevc_open_gop.mp4"])
def test_remuxed_frames_are_uncropped_and_tagged_as_full_range_bt601(tmp_path, name):
    video = create_video(tmp_path / name, **STREAMS[name])
    (frame,) = decode_frames(remux_clip(video, np.array([10])).data)
    track = get_track(video)
    assert (frame.width, frame.height) == (track.width, track.height) == (80, 64)
    assert (frame.colorspace, frame.color_range) == (BT601, av.video.reformatter.ColorRange.JPEG)


@pytest.mark.parametrize("name", ["h264.mp4", "hevc_open_gop.mp4"])
def test_clip_holds_only_the_packets_that_it_needs(tmp_path, name):
    video = create_video(tmp_path / name, 300, **STREAMS[name])
    early, late = (len(decode_frames(remux_clip(video, np.array([start + 7])).data)) for start in (10, 280))
    assert early == late < 8  # frames 0 to 7 of the group, without the unreferenced ones
    assert len(decode_frames(remux_clip(video, np.array([0, 100, 290])).data)) == 3


def test_h264_key_frames_that_are_not_idr_pictures_are_rejected(tmp_path):
    video = create_video(tmp_path / "a.mp4", **{"x264-params": f"{X264}:open-gop=1"})
    with pytest.raises(UnsupportedStreamError, match="not an entry point"):
        remux_clip(video, np.array([12]))


def test_reordering_beyond_the_decoder_buffer_is_rejected(tmp_path, monkeypatch):
    video = create_video(tmp_path / "a.mp4", **STREAMS["h264.mp4"])
    monkeypatch.setattr(remux, "MAX_REORDER_DISTANCE", 1)
    remux_clip(video, np.array([0, 2, 4]))  # stored as 0, 4, 2
    with pytest.raises(UnsupportedStreamError, match="reordered"):
        remux_clip(video, np.array([1]))  # stored as 0, 4, 2, 1


def test_file_that_was_truncated_after_indexing_is_rejected(tmp_path):
    video = create_video(tmp_path / "a.mp4")
    video.path.write_bytes(video.path.read_bytes()[: int(video.frame_index.packets["offset"][-1])])
    with pytest.raises(UnsupportedStreamError, match="shorter"):
        remux_clip(video, np.arange(FRAME_COUNT))


@pytest.mark.parametrize(
    ("codec", "packet", "reason"),
    [
        ("h264", b"\0\0\0\3\x67\x64\x01" + b"\0\0\0\2\x65\x80", "parameter sets change"),
        ("h264", b"\0\0\0\2\x41\x80" * 2, "2 pictures"),
        ("h264", b"\0\0\0\x09\x41\x80", "does not fit"),
        ("h264", b"\0\0\0\2\x41\x80" + b"\0\0\0\2\x74\x80", "type 20"),
        ("mpeg4", b"\0\0\1\xb6\x80", "I-VOP or a P-VOP"),
        ("vp9", b"\x84\0\0", "hidden"),
        ("vp9", b"\x86\0\xc1\1\1\xc1", "hidden"),
    ],
)
def test_packets_without_exactly_one_plain_picture_are_rejected(codec, packet, reason):
    with pytest.raises(UnsupportedStreamError, match=reason):
        create_parser(codec, b"\1\x64\0\x0a\xff\xe0\0")(memoryview(packet), False)


@pytest.mark.parametrize(
    ("color_space", "full_range", "bound", "exact_fraction"),
    [(BT601, False, 1, 1), (BT601, True, 1, 1), (1, False, 25, 0.95), (1, True, 39, 0.84), (9, False, 17, 0.97)],
)
def test_color_correction_is_bounded_over_the_rgb_cube(color_space, full_range, bound, exact_fraction):
    levels = np.linspace(0, 255, 52)
    expected = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(-1, 3)
    to_rgb, applied = get_yuv_to_rgb_matrix(color_space, full_range), get_yuv_to_rgb_matrix(BT601, full_range=True)
    samples = (expected - to_rgb[:, 3]) @ np.linalg.inv(to_rgb[:, :3]).T
    decoded = (samples @ applied[:, :3].T + applied[:, 3]).clip(0, 255).round()
    correction = compute_color_correction(color_space, full_range)
    errors = np.abs((decoded @ correction[:, :3].T + correction[:, 3]).clip(0, 255) - expected).max(1)
    assert errors.max() <= bound and (errors <= 1).mean() >= exact_fraction
