import csv
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
import numpy as np
import pytest

from fastvar.inference.recognizer import Recognizer
from fastvar.inference.window_scoring import score_video_windows
from fastvar.live import connection
from fastvar.live.address import parse_addresses
from fastvar.live.connection import open_connection
from fastvar.live.frames import ConnectionDecoder
from fastvar.live.monitor import LiveMonitor
from tests.live.servers import BACKGROUND, GREEN, RED, TIMEOUT_SECONDS, create_color_recognizer, run_thread
from tests.tiny_models import create_tiny_model, make_color_frames, save_tiny_model
from tests.videos import write_video

VARIABLE_TIMESTAMPS = np.cumsum([7, *np.random.default_rng(0).choice([1, 1, 1, 2, 5, 20], 59)]).tolist()


def rotate_stream(stream):
    stream.set_display_rotation(90)
    stream.cctx.sample_aspect_ratio = Fraction(4, 3)


FILES = {
    "trailing_index.mp4": {"bf": 2, "g": 8},
    "rotated.mov": {"prepare": rotate_stream},
    "variable_rate.mkv": {"timestamps": VARIABLE_TIMESTAMPS},
    "rounded_timestamps.mkv": {"rate": 30},
    "b_frames.avi": {"bf": 2, "g": 9},
    "interlaced.ts": {"flags": "+ildct"},
    "raw.h264": {"bf": 2},
    "ten_bits.mkv": {"pix_fmt": "yuv420p10le"},
    "truncated.ts": {"bf": 0},
    "restarted_clock.ts": {"bf": 2},
}


@contextmanager
def pipe_bytes(data):
    """Yield the path of a pipe that delivers `data`."""
    read_descriptor, write_descriptor = os.pipe()

    def write_data(_):
        with suppress(BrokenPipeError), os.fdopen(write_descriptor, "wb") as pipe:
            pipe.write(data)

    with run_thread(write_data), os.fdopen(read_descriptor, "rb"):
        yield f"/dev/fd/{read_descriptor}"


def list_timeline_events(segments):
    labeled = [segment for segment in segments if segment["label"]]
    return [(kind, segment["label"], segment[kind]) for segment in labeled for kind in ("start", "end")]


@pytest.fixture(scope="module")
def model():
    return Recognizer(create_tiny_model("htsnet", flow_rate=10.0, flow_lossless=True, test_views=1))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("name", FILES)
def test_pipe_first_pass_and_indexed_file_give_equal_scores(model, tmp_path, name):
    path = write_video(tmp_path / name, 60 if "variable" in name else 40, **FILES[name])
    if name == "truncated.ts":
        path.write_bytes(path.read_bytes()[:-100])
    if name == "restarted_clock.ts":
        path.write_bytes(2 * path.read_bytes())
    scorer = model.create_window_scorer(*((1.9, 1.1) if "variable" in name else (0.5, 0.3)))
    first_pass, indexed = (list(score_video_windows(scorer, path, None, 25)) for _ in range(2))
    with pipe_bytes(path.read_bytes()) as pipe, open_connection(*parse_addresses([pipe])) as opened:
        decoder = ConnectionDecoder(opened, scorer.settings)
        piped = scorer.score_windows([*decoder.iter_windows(lambda: False), *decoder.flush_windows()])
    assert first_pass == indexed and len({tuple(scores.probabilities) for scores in indexed}) > 3
    assert [scores.probabilities for scores in piped] == [scores.probabilities for scores in indexed]
    np.testing.assert_allclose([scores[:2] for scores in piped], [scores[:2] for scores in indexed], atol=1e-9)


def test_several_files_keep_their_own_events_and_skip_nothing(tmp_path, capsys):
    model = create_color_recognizer()
    colors = {"a.mkv": [RED] * 90 + [BACKGROUND] * 40 + [GREEN] * 70, "b.avi": [GREEN] * 30 + [RED] * 30}
    paths = [str(write_video(tmp_path / name, make_color_frames(values))) for name, values in colors.items()]
    (tmp_path / "empty.ts").touch()
    monitor = LiveMonitor(model.create_window_scorer(step=0.04), parse_addresses([*paths, f"{tmp_path}/empty.ts"]))
    events = list(monitor.iter_events())
    for path in paths:
        expected = list_timeline_events(map(vars, model.timeline(path, step=0.04)))
        assert [(event.event, event.label, event.time) for event in events if event.source == path] == expected
        assert len(expected) == 4
    (notice,) = capsys.readouterr().err.splitlines()
    assert "empty.ts: " in notice and monitor.has_failures


def test_output_formats_and_usage_errors(run, run_command, tmp_path):
    path = write_video(tmp_path / "v.mkv", 30)
    outputs = [
        run_command("predict", run, path, "--live", "--threshold=0", *flag) for flag in ([], ["--json"], ["--csv"])
    ]
    assert [status for status, _, _ in outputs] == [0, 0, 0]
    table, json_lines, csv_lines = (output.splitlines() for _, output, _ in outputs)
    events = [json.loads(line) for line in json_lines]
    assert list(events[0]) == ["source", "event", "label", "time", "confidence"]
    assert list(csv.DictReader(csv_lines)) == [{key: str(value) for key, value in event.items()} for event in events]
    assert table[1].split()[:3] == ["00:00:00.000", "start", events[0]["label"]] and len(table) == len(csv_lines)
    for arguments, message in [
        ([path, "--live", "--timeline"], "cannot be combined"),
        (["rtsp://admin:secret@127.0.0.1/a"], "rtsp://127.0.0.1/a is a live source, and needs --live"),
        (["/dev/null", "--live"], "/dev/null: "),
        ([tmp_path, "--live"], "is not a live source"),
    ]:
        status, output, errors = run_command("predict", run, *arguments)
        assert (status, output) == (2, "") and message in errors


def test_device_is_opened_as_a_real_time_v4l2_source(tmp_path, monkeypatch):
    path, calls, open_stream = (
        write_video(tmp_path / "v.nut", codec="rawvideo", pix_fmt="yuyv422"),
        [],
        connection.open_container_stream,
    )
    monkeypatch.setattr(
        connection,
        "open_container_stream",
        lambda _, source, **options: calls.append((source, options["format_name"])) or open_stream(path),
    )
    with open_connection(*parse_addresses(["/dev/null"])) as opened:
        decoder = ConnectionDecoder(opened, create_color_recognizer().create_window_scorer(0.2).settings)
        window = next(decoder.iter_windows(lambda: False))
        assert opened.is_real_time and window.video.read_frames().shape == (5, 48, 64, 3)
    assert calls == [("/dev/null", "v4l2")] and av.ContainerFormat("v4l2").is_input


@contextmanager
def start_command(run):
    command = [sys.executable, "-m", "fastvar.predict", run, "-", "--live", "--json", "--threshold=0", "--device=cpu"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        timer = threading.Timer(4 * TIMEOUT_SECONDS, process.kill)
        timer.start()
        try:
            yield process
        finally:
            timer.cancel()
            process.kill()


def test_standard_input_gives_the_timeline(run, run_command, tmp_path):
    path = write_video(
        tmp_path / "v.mp4",
        np.random.default_rng(0)
        .integers(256, size=(5, 1, 1, 3), dtype=np.uint8)
        .repeat(20, 0)
        .repeat(48, 1)
        .repeat(64, 2),
    )
    segments = json.loads(
        run_command("predict", run, path, "--timeline", "--json", "--threshold=0", "--device=cpu")[1]
    )["segments"]
    with start_command(run) as process:
        events = [json.loads(line) for line in process.communicate(path.read_bytes())[0].splitlines()]
    assert process.returncode == 0 and {event["source"] for event in events} == {"-"}
    assert [(event["event"], event["label"], event["time"]) for event in events] == list_timeline_events(segments)
    assert [event["confidence"] for event in events[1::2]] == [segment["confidence"] for segment in segments]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGPIPE])
def test_command_stops_cleanly_while_its_input_is_open(run, tmp_path, signal_number):
    with start_command(run) as process:
        process.stdin.write(write_video(tmp_path / "v.mkv", make_color_frames([RED] * 300)).read_bytes())
        process.stdin.flush()
        events = [json.loads(process.stdout.readline())]  # flushed before the input ends
        if signal_number == signal.SIGINT:
            process.send_signal(signal_number)
            events += map(json.loads, process.stdout)
            assert [event["event"] for event in events] == ["start", "end"]
        process.stdout.close()
        assert process.wait() == 128 + signal_number and b"Traceback" not in process.stderr.read()
