"""Damaged clocks, concatenated segments and held frames."""

import json
from fractions import Fraction
from random import Random

import av
import numpy as np
import pytest

import fastvar
from fastvar.inference.recognizer import Recognizer
from fastvar.inference.sliding_window import plan_windows
from fastvar.structures.samples import Sample
from fastvar.utils.errors import VideoError
from fastvar.video import file_source
from fastvar.video.correction.timestamps import MAX_FILE_GAP_SECONDS, MAX_STREAM_GAP_SECONDS, repair_timestamps
from fastvar.video.factory import open_video
from fastvar.video.index_cache import get_file_cache_key
from tests.optical_flow.helpers import read_fields
from tests.tiny_models import create_color_model
from tests.videos import decode_all_frames, write_video

TS_PACKET_BYTES = 188


def write_retimed_video(path, milliseconds, last_duration=40, **options):
    """Write a video whose packets, in stored order, have the timestamps `milliseconds`."""
    source_path = write_video(path.with_name("source.mkv"), len(milliseconds), size=(32, 32), **{"bf": 0} | options)
    durations = np.diff(milliseconds, append=milliseconds[-1] + last_duration).tolist()
    with av.open(source_path) as source, av.open(path, "w") as container:
        stream = container.add_stream_from_template(source.streams[0])
        for packet, timestamp, duration in zip(source.demux(), milliseconds, durations, strict=False):
            packet.stream, packet.time_base = stream, Fraction(1, 1000)
            packet.pts, packet.dts, packet.duration = timestamp, timestamp, duration
            container.mux(packet)
    return path


def shift_transport_stream(path, offsets):
    """Add `offsets[i]` seconds to the timestamps of frame i, modulo the 33-bit clock. Muxers refuse to."""
    data, remaining_offsets = bytearray(path.read_bytes()), iter(offsets)
    for start in range(0, len(data), TS_PACKET_BYTES):
        if (data[start + 1] & 0x5F, data[start + 2]) != (0x41, 0):  # not the start of a video PES packet
            continue
        header, offset = data.index(b"\0\0\1\xe0", start), round(90_000 * next(remaining_offsets))
        for position in (header + 9, header + 14)[: (data[header + 7] >> 6) - 1]:
            bits = int.from_bytes(data[position : position + 5])
            ticks = ((bits >> 33 & 7) << 30 | (bits >> 17 & 0x7FFF) << 15 | bits >> 1 & 0x7FFF) + offset
            bits = bits & 0xF100010001 | (ticks >> 30 & 7) << 33 | (ticks >> 15 & 0x7FFF) << 17 | (ticks & 0x7FFF) << 1
            data[position : position + 5] = bits.to_bytes(5)
    path.write_bytes(data)


@pytest.mark.parametrize("max_gap_seconds", [MAX_STREAM_GAP_SECONDS, MAX_FILE_GAP_SECONDS])
def test_repair_timestamps_recovers_each_time_after_random_damage(max_gap_seconds):
    for seed in range(300):
        random = Random(seed)
        step = random.choice([1500, 3003, 3600, 9000])
        expected = np.arange(300.0) * step
        pts = expected + random.randrange(2**33)
        for index in range(20, 280, 20):
            damaged = slice(index, index + random.randint(1, 6))
            match random.choice(["none", "missing", "repeated", "stray", "noise", "reset", "wrap", "pause", "jump"]):
                case "missing":
                    pts[damaged] = np.nan
                case "repeated":
                    pts[damaged] = pts[index - 1]
                case "stray":
                    pts[damaged] += random.choice([-1, 1]) * step * random.choice([9.5, 40.5, 1e5, 1e7])
                case "noise":
                    pts[damaged] += [random.uniform(-1e9, 1e9) for _ in pts[damaged]]
                case "reset":
                    pts[index:] -= step * random.randint(400, 10**6)
                case "wrap":
                    pts[index:] -= 2**33
                case "pause":
                    pause = random.randint(1, 9 * 90_000)
                    pts[index:] += pause
                    expected[index:] += pause
                case "jump":
                    pts[index:] += 90_000 * max_gap_seconds * random.uniform(1.1, 9)
        timestamps, _ = repair_timestamps(pts, 1 / 90_000, 1.0, max_gap_seconds)
        np.testing.assert_allclose(timestamps, expected / 90_000, atol=1e-6, err_msg=f"seed {seed}")


def test_repair_timestamps_increases_strictly_for_any_input():
    random = np.random.default_rng(0)
    for _ in range(500):
        pts = random.choice(
            [np.nan, *random.integers(-5, 5, 6) * 10.0 ** random.integers(0, 9, 6)], random.integers(1, 30)
        )
        timestamps, _ = repair_timestamps(pts, 1e-3, 0.04, MAX_STREAM_GAP_SECONDS)
        assert (len(timestamps), timestamps[0], np.all(np.diff(timestamps) > 0)) == (len(pts), 0, True)


@pytest.mark.parametrize(
    ("pts", "expected"),
    [
        ([0, 40, 40, 80, 120], [0, 40, 60, 80, 120]),  # an extra frame
        ([0, 0, 0, 0, 160, 160, 160, 160, 320], range(0, 321, 40)),  # a coarse clock
        ([0, 40, 80, 80, 80], range(0, 161, 40)),  # a stopped clock
        ([0, 40, 80, 80, 5000, 5040], [0, 40, 80, 120, 5000, 5040]),
        ([9e6, 40, 80, 120, -9e6], range(0, 161, 40)),
        ([0, 40, 80, 120, 160] * 3, range(0, 561, 40)),
        ([0, 30_000, 60_000], [0, 30_000, 60_000]),  # a time lapse
    ],
)
def test_repair_timestamps_examples(pts, expected):
    assert 1000 * repair_timestamps(np.array(pts, float), 1e-3, 1.0, 10)[0] == pytest.approx(list(expected))


def test_repeated_timestamps_do_not_shift_later_frames(tmp_path):
    path = write_retimed_video(tmp_path / "a.mkv", [40 * (index - (index % 10 == 9)) for index in range(150)])
    video, clip = open_video(Sample(path)), open_video(Sample(path, seconds=(4, 5)))
    assert (video.end_seconds, clip.frame_offset, len(clip)) == (pytest.approx(6), 100, 25)
    assert video.cache_key != get_file_cache_key(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.ts", "a.mpg", "a.h264"])
def test_ordinary_file_keeps_the_key_of_its_cached_flow(tmp_path, name):
    path = write_video(tmp_path / name, 40, bf=2)
    status = path.stat()
    assert open_video(Sample(path)).cache_key == f"{path}|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}"


def test_timestamps_in_stored_order_are_sorted(tmp_path):
    path = write_retimed_video(tmp_path / "a.mkv", list(range(0, 1200, 40)), codec="mpeg4", bf=2)
    assert open_video(Sample(path)).timestamps == pytest.approx(np.arange(30) / 25)


@pytest.mark.parametrize("b_frame_count", [0, 2])
@pytest.mark.parametrize("damage", ["stray", "reset", "jump", "wrap"])
def test_transport_stream_with_a_damaged_clock_plays_continuously(tmp_path, damage, b_frame_count):
    path = write_video(tmp_path / "a.ts", 60, g=10, bf=b_frame_count)
    expected, indices = decode_all_frames(path), np.arange(60)
    offsets = {
        "stray": 20_000 - 9800 * (indices == 25),
        "reset": 100 * (indices < 30),
        "jump": 3600 * (indices >= 30),
        "wrap": np.full(60, -1.0),
    }
    shift_transport_stream(path, offsets[damage].tolist())
    video = open_video(Sample(path))
    assert [*video.timestamps, video.end_seconds] == pytest.approx(np.arange(61) / 25)
    assert np.array_equal(open_video(Sample(path, seconds=(1.6, 2))).read_frames(), expected[40:50])


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
@pytest.mark.parametrize(("start_step", "size"), [(43, (64, 48)), (0, (64, 48)), (43, (128, 96))])
def test_concatenated_segments_give_every_frame(tmp_path, monkeypatch, codec, start_step, size):
    parts = [
        write_video(
            tmp_path / f"{index}.ts",
            43,
            size=size if index == 1 else (64, 48),
            seed=index,
            codec=codec,
            timestamps=range(5 + index * start_step, 999),
            g=10,
        )
        for index in range(3)
    ]
    path = tmp_path / "joined.ts"
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    video = open_video(Sample(path))
    lost_indices = [42, 85] if (codec, size) == ("mpeg2video", (128, 96)) else []  # FFmpeg drops them at a resize
    assert (video.warning, video.timestamps) == ("", pytest.approx(np.delete(np.arange(129), lost_indices) / 25))
    assert np.array_equal(video.read_frames()[-43:], decode_all_frames(parts[2]))
    decoded, decode_packets = [], file_source._decode_packets
    monkeypatch.setattr(file_source, "_decode_packets", lambda *a: (decoded.append(0) or f for f in decode_packets(*a)))
    for index in (40, 80, 120):
        video.read_frames([index])
    assert len(decoded) < 60


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_transport_stream_that_lost_reference_frames_is_damaged(tmp_path, codec):
    path = write_video(tmp_path / "a.ts", 60, codec=codec, g=30, bf=0)
    with av.open(path) as container:
        positions = [packet.pos for packet in container.demux()]
    data = path.read_bytes()
    path.write_bytes(data[: positions[10]] + data[positions[13] :])
    with pytest.raises(VideoError, match="damaged near frame"):
        fastvar.read_frames(path)


@pytest.fixture
def screen_recording(tmp_path):
    """30 seconds, with frames only from 0 to 2 s and from 12 to 14 s."""
    return write_retimed_video(tmp_path / "rec.mp4", [*range(0, 2000, 40), *range(12_000, 14_000, 40)], 16_040)


def test_interval_includes_a_held_frame(screen_recording):
    expected = {(0, 2): (0, 50), (4, 10): (49, 1), (10, 13): (49, 26), (12, 14): (50, 50), (16, 28): (99, 1)}
    for seconds, frame_range in (expected | {(0.5, 1): (13, 12), (0.05, 0.07): (1, 1)}).items():
        clip = open_video(Sample(screen_recording, seconds=seconds))
        assert (clip.frame_offset, len(clip)) == frame_range
    with pytest.raises(VideoError, match="no frame from 30 s"):
        open_video(Sample(screen_recording, seconds=(30, 31)))


def test_scan_reports_the_length_of_each_cut(screen_recording, run_command):
    table = screen_recording.with_name("labels.csv")
    table.write_text("path,label,start,end\nrec.mp4,a,0,2\nrec.mp4,b,4,10\nrec.mp4,a,12,14\nrec.mp4,b,16,28\n")
    videos = json.loads(run_command("scan", table, "--json")[1])["videos"]
    assert [video["seconds"] for video in videos] == [2, 6, 2, 12]


@pytest.mark.parametrize("fps", [0, 10])
def test_held_frame_has_zero_flow(screen_recording, fps):
    moving, still = (open_video(Sample(screen_recording, frames=(49, stop))) for stop in (51, 50))
    moving_field = read_fields(moving, [0], (32, 32), 0.01, "cpu", fps)
    assert read_fields(still, [0], (32, 32), 0.01, "cpu", fps).unique().tolist() == [128]
    assert (moving_field != 128).any()


def test_timeline_covers_held_frames(screen_recording):
    frame_ranges, _ = plan_windows(open_video(Sample(screen_recording)), 2, 2)
    assert frame_ranges.tolist() == [[0, 50], *[[49, 50]] * 5, [50, 100], *[[99, 100]] * 8]
    assert Recognizer(create_color_model()).timeline(screen_recording, 8, 8)[-1].end == pytest.approx(30)
