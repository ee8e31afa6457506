import base64
import io
import shutil
import socket
import time
from contextlib import ExitStack, closing

import pytest
from PIL import Image

from fastvar import UserError
from fastvar.live import frames, source_reader
from fastvar.live.address import parse_addresses
from fastvar.live.monitor import LiveMonitor
from tests.live.servers import (
    BACKGROUND,
    GREEN,
    LOOPBACK,
    RED,
    Camera,
    collect_events,
    create_color_recognizer,
    expect_no_connection,
    find_free_port,
    run_http_server,
    run_rtsp_server,
    run_thread,
    wait_until,
)
from tests.tiny_models import make_color_frames
from tests.videos import write_video

WINDOW_SECONDS = 0.48


@pytest.fixture
def scorer(monkeypatch):
    monkeypatch.setattr(source_reader, "RETRY_SECONDS", (0.05, 0.2))
    return create_color_recognizer().create_window_scorer()


def list_changes(events, source=None):
    return [f"{event.event} {event.label}" for _, event in events if source in (None, event.source)]


def read_all_events(scorer, *arguments):
    return list(LiveMonitor(scorer, parse_addresses(arguments)).iter_events())


def send_motion_jpeg(handler, colors, interval_seconds):
    handler.send_body(200, Content_Length=None, Content_Type="multipart/x-mixed-replace; boundary=frame")
    start = time.monotonic()
    for index, frame in enumerate(make_color_frames(colors)):
        Image.fromarray(frame).resize((320, 240)).save(image := io.BytesIO(), "JPEG")
        time.sleep(max(0, start + index * interval_seconds - time.monotonic()))
        header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {image.tell()}\r\n\r\n"
        handler.wfile.write(header.encode() + image.getvalue() + b"\r\n")


@pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs the RTSP server mediamtx")
def test_rtsp_events_are_prompt_and_survive_a_server_restart(scorer, tmp_path, capfd):
    port = find_free_port()
    name, url = f"rtsp://{LOOPBACK}:{port}/door", f"rtsp://admin:s%23cret@{LOOPBACK}:{port}/door"
    camera = Camera(name, "rtsp", RED, rtsp_transport="tcp")
    with ExitStack() as monitor_stack:
        with run_rtsp_server(tmp_path, port, "admin", "s#cret"), run_thread(camera.send_frames):
            wait_until(lambda: camera.frame_count > 2)
            events = monitor_stack.enter_context(collect_events(scorer, url))
            wait_until(lambda: list_changes(events) == ["start red"])
            camera.color, change_time = GREEN, time.monotonic()
            wait_until(lambda: list_changes(events)[-1] == "start green")
            assert events[-1][0] - change_time < WINDOW_SECONDS + 2
        wait_until(lambda: list_changes(events)[-1] == "end green")
        camera, restart_time = Camera(name, "rtsp", RED, rtsp_transport="tcp"), time.monotonic()
        with run_rtsp_server(tmp_path, port, "admin", "s#cret"), run_thread(camera.send_frames):
            wait_until(lambda: list_changes(events)[-1] == "start red")
            monitor_stack.close()
            with pytest.raises(UserError, match=f"^{name}: .*401"):
                read_all_events(scorer, url.replace("cret", "wrong"))
    assert list_changes(events, name) == ["start red", "end red", "start green", "end green", "start red", "end red"]
    times = [event.time for _, event in events]
    assert times == sorted(times) and times[4] - times[2] > restart_time - change_time - 2
    errors = capfd.readouterr().err
    assert "; reconnecting" in errors and f"{name}: reconnected" in errors and "cret" not in errors


def test_udp_sources_wait_for_their_senders_and_share_batches(scorer, monkeypatch):
    urls = [f"udp://{LOOPBACK}:{find_free_port(socket.SOCK_DGRAM)}" for _ in range(2)]
    cameras = [Camera(url, "mpegts", color, localaddr=LOOPBACK) for url, color in zip(urls, (RED, GREEN), strict=True)]
    score_windows, batch_sizes = scorer.score_windows, []

    def score_slowly(windows, source_keys):
        batch_sizes.append(len(set(source_keys)))
        time.sleep(0.3 * bool(windows))
        return score_windows(windows, source_keys)

    monkeypatch.setattr(scorer, "score_windows", score_slowly)
    with (
        collect_events(scorer, *urls) as events,
        run_thread(cameras[0].send_frames),
        run_thread(cameras[1].send_frames),
    ):
        wait_until(lambda: len(events) == 2 and max(batch_sizes) == 2)
        cameras[0].color = BACKGROUND
        wait_until(lambda: len(events) == 3)
    assert [list_changes(events, url) for url in urls] == [["start red", "end red"], ["start green", "end green"]]


def test_slow_model_skips_windows_and_stays_current(monkeypatch, capsys):
    scorer = create_color_recognizer().create_window_scorer(step=0.04)
    score_windows = scorer.score_windows
    monkeypatch.setattr(scorer, "score_windows", lambda *batch: time.sleep(0.25) or score_windows(*batch))
    url = f"udp://{LOOPBACK}:{find_free_port(socket.SOCK_DGRAM)}"
    camera = Camera(url, "mpegts", RED, localaddr=LOOPBACK)
    with collect_events(scorer, url) as events, run_thread(camera.send_frames):
        wait_until(lambda: events and camera.frame_count > 60)  # scoring all these windows would take 12 s
        camera.color, change_time = GREEN, time.monotonic()
        wait_until(lambda: list_changes(events)[-1] == "start green")
    assert events[2][0] - change_time < WINDOW_SECONDS + 2
    assert "to keep up with real time; raise --step from 0.04 s" in capsys.readouterr().err


def test_motion_jpeg_is_timed_by_arrival_and_reconnects(scorer):
    with (
        run_http_server(lambda handler: send_motion_jpeg(handler, [BACKGROUND] * 15 + [RED] * 8, 0.1)) as endpoint,
        collect_events(scorer, f"http://{endpoint}/video") as events,
    ):
        wait_until(lambda: len(events) >= 3)
    assert list_changes(events)[:3] == ["start red", "end red", "start red"]
    assert 1.0 < events[0][1].time < 2.0  # at FFmpeg's assumed 25 frames a second it would be 0.6


def test_source_that_falls_behind_is_reopened(scorer, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(frames, "MAX_LAG_SECONDS", 0.3)
    data, requests = write_video(tmp_path / "v.flv", make_color_frames([RED] * 300), g=1).read_bytes(), []

    def send_slowly(handler):
        requests.append(handler.path)
        handler.send_body(200, data[: len(data) // 2], Content_Length=None)
        for start in range(len(data) // 2, len(data), 100):
            time.sleep(0.2)
            handler.wfile.write(data[start : start + 100])

    with run_http_server(send_slowly) as endpoint, collect_events(scorer, f"http://{endpoint}/v"):
        wait_until(lambda: len(requests) > 1)
    assert "s behind" in capsys.readouterr().err


@pytest.mark.parametrize("scheme", ["Basic", "Digest"])
def test_http_file_is_read_once_through_authentication_and_a_local_redirect(scorer, tmp_path, scheme):
    data = write_video(tmp_path / "v.mp4", make_color_frames([RED] * 100 + [BACKGROUND] * 100)).read_bytes()
    expected = (
        "Basic " + base64.b64encode(b"admin:se/cret").decode() if scheme == "Basic" else 'Digest username="admin"'
    )

    def send_file(handler):
        if not handler.headers.get("Authorization", "").startswith(expected):
            handler.send_body(401, WWW_Authenticate=f'{scheme} realm="camera", nonce="1"')
        elif handler.path == "/old":
            handler.send_body(302, Location="/new")
        else:
            handler.send_body(200, data)

    with run_http_server(send_file) as endpoint:
        events = read_all_events(scorer, f"http://admin:se%2Fcret@{endpoint}/old")
        with pytest.raises(UserError, match=f"^http://{endpoint}/old: .*401; check the user"):
            read_all_events(scorer, f"http://guest:se%2Fcret@{endpoint}/old")
    assert [event.time for event in events] == pytest.approx([0, 4], abs=0.25)


@pytest.mark.parametrize(
    ("status", "body", "reason"),
    [
        (302, "", "redirects to another server"),
        (200, "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://{}/a.ts\n#EXT-X-ENDLIST\n", "not a readable video"),
        (200, "ffconcat version 1.0\nfile http://{}/a.ts\n", "not a readable video"),
    ],
)
def test_http_server_cannot_refer_to_another_address(scorer, monkeypatch, status, body, reason):
    with expect_no_connection() as other:
        monkeypatch.setenv("http_proxy", f"http://{other}")
        monkeypatch.setenv("no_proxy", "")

        def send_reference(handler):
            handler.send_body(status, body.format(other).encode(), Location=f"http://{other}/a.ts")

        with run_http_server(send_reference) as endpoint, pytest.raises(UserError, match=reason):
            read_all_events(scorer, f"http://{endpoint}/list.m3u8")


def test_rtsp_redirect_is_not_followed(scorer):
    with expect_no_connection() as other, socket.create_server((LOOPBACK, 0)) as listener:

        def send_redirect(_):
            with closing(listener.accept()[0]) as client:
                client.recv(4096)
                client.sendall(f"RTSP/1.0 302 Moved\r\nCSeq: 1\r\nLocation: rtsp://{other}/a\r\n\r\n".encode())

        with run_thread(send_redirect), pytest.raises(UserError, match="redirects to another address"):
            read_all_events(scorer, f"rtsp://{LOOPBACK}:{listener.getsockname()[1]}/a")


def test_unreachable_source_is_an_error_only_if_no_other_works(scorer, tmp_path, capsys):
    url = f"rtsp://admin:secret@{LOOPBACK}:{find_free_port()}/a"
    with pytest.raises(UserError, match=rf"^rtsp://{LOOPBACK}:\d+/a: Connection refused$"):
        read_all_events(scorer, url)
    path = write_video(tmp_path / "v.mkv", make_color_frames([RED] * 30))
    errors = []
    with collect_events(scorer, url, str(path)) as events:
        wait_until(
            lambda: errors.append(capsys.readouterr().err) or "Connection refused; reconnecting" in "".join(errors)
        )
        wait_until(lambda: list_changes(events) == ["start red", "end red"])
