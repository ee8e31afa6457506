"""The indexing of corrupt and malformed files, and the index cache."""

import os
import shutil
import struct
from random import Random

import av
import numpy as np
import pytest

import fastvar
from fastvar.structures.samples import Sample
from fastvar.utils.errors import VideoError
from fastvar.video import index_cache, indexer
from fastvar.video.index_cache import count_sample_frames, index_videos
from tests.videos import decode_all_frames, write_video


def index_file(path):
    return index_videos([path])[path]


def list_packet_ranges(path):
    with av.open(path) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


def remux_faststart(path):
    """Return a copy of the MP4 `path` with its index at the start, so that it stays readable when truncated."""
    target = path.with_name(f"web-{path.name}")
    with av.open(path) as source, av.open(target, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream_from_template(source.streams[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            container.mux(packet)
    return target


def test_index_ignores_frame_count_in_header(tmp_path):
    path = write_video(tmp_path / "a.avi", 30)
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"strh") + 40, 431)
    path.write_bytes(data)
    assert index_file(path).frame_count == len(fastvar.read_frames(path)) == 30


@pytest.mark.parametrize("inside_packet", [False, True])
@pytest.mark.parametrize(("name", "codec"), [("a.avi", None), ("a.avi", "mjpeg"), ("a.mp4", None), ("a.mkv", None)])
def test_truncated_file_warns_and_yields_only_intact_frames(tmp_path, capsys, name, codec, inside_packet):
    path = write_video(tmp_path / name, 40, size=(128, 96), codec=codec, pix_fmt="yuvj420p" if codec else "yuv420p")
    path = remux_faststart(path) if path.suffix == ".mp4" else path
    all_frames, (position, size) = decode_all_frames(path), list_packet_ranges(path)[20]
    os.truncate(path, position + inside_packet * size // 2)
    assert "ends early" in index_file(path).warning
    frames = fastvar.read_frames(path).numpy()
    assert len(frames) == index_file(path).frame_count == 20
    assert {frame.tobytes() for frame in frames} <= {frame.tobytes() for frame in all_frames}
    assert "ends early" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["mpeg4.avi", "h264.mp4", "h264.mkv", "mjpeg.avi"])
def test_read_frames_rejects_corruption_before_the_end(tmp_path, name):
    settings = {"codec": "mjpeg", "pix_fmt": "yuvj420p"} if "mjpeg" in name else {}
    path = write_video(tmp_path / name, 40, size=(128, 96), g=10, **settings)
    position, size = list_packet_ranges(path)[20]
    with path.open("r+b") as file:
        file.seek(position + size // 2)
        file.write(bytes(size // 3))
    with pytest.raises(VideoError, match=r"damaged near frame 2\d"):
        fastvar.read_frames(path)


def test_index_detects_packets_skipped_by_the_demuxer(tmp_path):
    path = write_video(tmp_path / "a.webm", 60, size=(128, 96), g=15)
    with path.open("r+b") as file:
        file.seek(list_packet_ranges(path)[20][0] - 8)
        file.write(bytes(16))
    assert "damaged near frame 20" in index_file(path).reason


def test_read_frames_skips_frames_with_missing_references(tmp_path):
    path = write_video(tmp_path / "a.m4v", 48, codec="mpeg4", g=12, bf=2)
    with av.open(path) as source, av.open(tmp_path / "cut.mkv", "w") as container:
        stream = container.add_stream_from_template(source.streams[0])
        for packet in [packet for packet in source.demux() if packet.size][7:]:
            packet.stream = stream
            container.mux(packet)
    assert np.array_equal(fastvar.read_frames(tmp_path / "cut.mkv"), decode_all_frames(path)[12:])


def test_read_frames_starts_at_the_first_key_frame(tmp_path):
    path = write_video(tmp_path / "a.ts", 36, codec="mpeg2video", g=12)
    all_frames = decode_all_frames(path)
    path.write_bytes(path.read_bytes()[list_packet_ranges(path)[5][0] :])
    assert np.array_equal(fastvar.read_frames(path), all_frames[12:])
    assert "starts without a key frame" in index_file(path).warning


@pytest.mark.parametrize("name", ["a.avi", "a.mp4", "a.webm", "a.ts"])
def test_random_corruption_yields_frames_or_video_error(tmp_path, name):
    original, random = write_video(tmp_path / name, 20, g=6).read_bytes(), Random(0)
    for trial in range(int(os.environ.get("FASTVAR_FUZZ_TRIALS", 25))):
        data = bytearray(original)
        for _ in range(3):
            offset = random.randrange(len(data))
            data[offset : offset + 4] = random.randbytes(4)
        path = tmp_path / f"{trial}{name}"
        path.write_bytes(data[: random.choice([len(data), random.randrange(len(data))])])
        if not isinstance(metadata := index_file(path), VideoError):
            assert len(fastvar.read_frames(path)) == metadata.frame_count


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"),
        ("list.mp4", "ffconcat version 1.0\nfile other.ts\n"),
    ],
)
def test_index_rejects_playlists(tmp_path, name, text):
    write_video(tmp_path / "other.ts")
    (tmp_path / name).write_text(text)
    assert len(decode_all_frames(tmp_path / name)) == 12  # as FFmpeg would by default
    assert "not a readable video" in index_file(tmp_path / name).reason


def test_index_reports_why_a_path_is_not_a_video(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "directory").mkdir()
    os.mkfifo(tmp_path / "pipe.avi")
    (tmp_path / "huge.y4m").write_text("YUV4MPEG2 W16000 H9000 F25:1 Ip C420\nFRAME\n")
    reasons = {
        "empty.mp4": "not a readable video",
        "directory": "no numbered frames",
        "pipe.avi": "neither a video file",
        "missing.avi": "No such file",
        "huge.y4m": "over the limit",
    }
    for name, reason in reasons.items():
        error = index_file(tmp_path / name)
        assert (error.path, reason in error.reason) == (str(tmp_path / name), True)


def test_index_is_cached_until_the_file_changes(tmp_path, monkeypatch):
    path, indexed_paths, index_video = write_video(tmp_path / "a.avi", 12), [], indexer.index_video
    monkeypatch.setattr(indexer, "index_video", lambda path, **_: indexed_paths.append(path) or index_video(path))
    first = index_file(path)
    assert (first.frame_count, first.width, first.height, first.codec) == (12, 64, 48, "mpeg4")
    assert first.duration_seconds == pytest.approx(0.48)
    assert (index_file(path), count_sample_frames(Sample(path, frames=(9, 99))), len(indexed_paths)) == (first, 3, 1)
    assert index_file(shutil.copy(path, tmp_path / "copy.avi")).digest == first.digest
    write_video(path, 7)
    assert index_file(path).frame_count == len(fastvar.read_frames(path)) == 7
    path.write_text("text")
    assert index_file(path).reason == index_file(path).reason
    assert indexed_paths.count(path) == 3


def test_index_is_rebuilt_for_another_ffmpeg_build(tmp_path, monkeypatch):
    path, indexed_paths, index_video = write_video(tmp_path / "a.avi"), [], indexer.index_video
    monkeypatch.setattr(indexer, "index_video", lambda path, **_: indexed_paths.append(path) or index_video(path))
    for library_version, expected_count in [((1, 0, 0), 1), ((1, 0, 0), 1), ((1, 0, 1), 2)]:
        monkeypatch.setitem(av.library_versions, "libavcodec", library_version)
        monkeypatch.setattr(index_cache, "_memory_cache", index_cache._MemoryCache())
        assert (count_sample_frames(Sample(path)), len(indexed_paths)) == (12, expected_count)


def test_parallel_indexing_matches_serial_indexing(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "MIN_PARALLEL_BYTES", 0)
    monkeypatch.setattr(index_cache, "get_cpu_count", lambda: 2)
    paths = [write_video(tmp_path / f"{count}.avi", count) for count in (3, 4)]
    (tmp_path / "bad.avi").write_text("text")
    *metadata, error = index_videos([*paths, tmp_path / "bad.avi"]).values()
    assert metadata == [indexer.index_video(path)[0] for path in paths]
    assert isinstance(error, VideoError)


@pytest.mark.parametrize(
    ("name", "settings", "decoder"),
    [
        ("a.avi", {}, "nvdec"),
        ("a.mp4", {}, "nvdec"),
        ("a.avi", {"bf": 2}, "pyav"),
        ("a.avi", {"codec": "libx264"}, "pyav"),
        ("a.avi", {"size": (72, 64)}, "pyav"),
        ("a.mkv", {}, "nvdec"),
        ("a.ts", {}, "pyav"),
        ("a.mp4", {"pix_fmt": "yuv422p"}, "pyav"),
        ("a.mp4", {"pix_fmt": "yuv420p10le"}, "pyav"),
        ("a.mp4", {"crf": 0}, "pyav"),
        ("a.mp4", {"pix_fmt": "yuvj420p"}, "nvdec"),
        ("a.mp4", {"size": (640, 360), "colorspace": "bt709"}, "nvdec"),
        ("a.mp4", {"codec": "libx265"}, "nvdec"),
        ("a.mp4", {"codec": "libx265", "pix_fmt": "yuv420p10le"}, "nvdec"),
        ("a.mp4", {"prepare": lambda stream: stream.set_display_rotation(90)}, "nvdec"),
    ],
)
def test_index_reports_nvdec_eligibility(tmp_path, name, settings, decoder):
    assert index_file(write_video(tmp_path / name, **{"size": (64, 64)} | settings)).decoder == decoder
