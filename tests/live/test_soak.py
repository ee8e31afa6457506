import gc
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from fastvar.inference.recognizer import Recognizer
from fastvar.live import source_reader
from fastvar.live.address import parse_addresses
from fastvar.live.monitor import LiveMonitor
from tests.live.servers import run_http_server
from tests.tiny_models import create_tiny_model
from tests.videos import write_video

DAY_SECONDS = 24 * 3600
SEGMENTS_PER_CONNECTION = 20


def measure_memory():
    """Return the resident bytes, Python's allocated blocks, the threads and the open files."""
    gc.collect()
    resident_bytes = 4096 * int(Path("/proc/self/statm").read_text().split()[1])
    counts = [len(list(Path("/proc/self", name).iterdir())) for name in ("task", "fd")]
    return np.array([resident_bytes, sys.getallocatedblocks(), *counts])


@pytest.mark.slow
@pytest.mark.parametrize("segment_count", [SEGMENTS_PER_CONNECTION, sys.maxsize], ids=["dropouts", "one connection"])
def test_memory_is_flat_over_days_of_a_fast_source(tmp_path, monkeypatch, segment_count):
    """The source has a frame every 4 s of its clock, and sends them as fast as they are read."""
    monkeypatch.setattr(source_reader, "RETRY_SECONDS", (0.001, 0.001))
    segment = write_video(tmp_path / "v.ts", 50, timestamps=range(0, 5000, 100), bf=0).read_bytes()
    scorer = Recognizer(create_tiny_model("htsnet", test_views=1)).create_window_scorer(80, 40, 0)
    score_windows, latest_times, samples = scorer.score_windows, [0.0], []

    def record_time(windows, source_keys):
        latest_times[0] = windows[-1].window.end if windows else latest_times[0]
        return score_windows(windows, source_keys)

    def send_segments(handler):
        handler.send_body(200, Content_Length=None)
        for _ in range(segment_count):
            handler.wfile.write(segment)

    def sample_memory():
        if latest_times[0] > (len(samples) + 1) * DAY_SECONDS / 2:
            samples.append(measure_memory())
        return len(samples) == 8 or time.monotonic() > deadline

    monkeypatch.setattr(scorer, "score_windows", record_time)
    deadline = time.monotonic() + 900
    with run_http_server(send_segments) as endpoint:
        events = LiveMonitor(scorer, parse_addresses([f"http://{endpoint}/v"])).iter_events(sample_memory)
        assert sum(1 for _ in events) > 0 and len(samples) == 8
    # Three days have 64,800 frames, so one retained object a frame would exceed the limit on blocks.
    growth = np.min(samples[-2:], 0) - np.max(samples[:2], 0)
    assert (growth <= [8 << 20, 3000, 1, 2]).all(), samples
