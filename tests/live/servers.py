"""Servers and senders on the loopback interface, and a monitor that runs beside a test."""

import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av

from fastvar.inference.recognizer import Recognizer
from fastvar.live.address import parse_addresses
from fastvar.live.monitor import LiveMonitor
from tests.tiny_models import create_color_model, make_color_frames

LOOPBACK = "127.0.0.1"
TIMEOUT_SECONDS = 30
RED, GREEN, BACKGROUND = range(3)


def create_color_recognizer():
    """Return a model whose window is 0.48 s, for which blue frames are the background."""
    return Recognizer(create_color_model(["red", "green", "background"]))


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.01)


def find_free_port(socket_type=socket.SOCK_STREAM):
    with socket.socket(type=socket_type) as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def is_port_open(port):
    with suppress(OSError), socket.create_connection((LOOPBACK, port)):
        return True
    return False


@contextmanager
def run_thread(function):
    """Run `function(stop_event)` on a thread during the block, and raise its exception afterwards."""
    stop_event, errors = threading.Event(), []

    def call_function():
        try:
            function(stop_event)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=call_function, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(TIMEOUT_SECONDS)
        if errors:
            raise errors[0]


@contextmanager
def collect_events(scorer, *arguments):
    """Yield a list that receives (time.monotonic(), event) for the sources `arguments`."""
    monitor, events = LiveMonitor(scorer, parse_addresses(arguments)), []

    def append_events(stop_event):
        for event in monitor.iter_events(stop_event.is_set):
            events.append((time.monotonic(), event))

    with run_thread(append_events):
        yield events


class Camera:
    """Sends H.264 frames of `color` to `url` in real time."""

    def __init__(self, url, format_name, color, **options):
        self.url, self.format_name, self.color, self.options, self.frame_count = url, format_name, color, options, 0

    def send_frames(self, stop_event):
        with av.open(self.url, "w", format=self.format_name, options=self.options) as container:
            stream = container.add_stream("libx264", 25, {"preset": "ultrafast", "tune": "zerolatency", "g": "5"})
            stream.cctx.width, stream.cctx.height, start = 64, 48, time.monotonic()
            while not stop_event.wait(start + self.frame_count / 25 - time.monotonic()):
                frame = av.VideoFrame.from_ndarray(make_color_frames([self.color])[0], "rgb24")
                frame.pts, frame.time_base = self.frame_count, Fraction(1, 25)
                container.mux(stream.encode(frame))
                self.frame_count += 1


@contextmanager
def run_rtsp_server(directory, port, user, password):
    """Run MediaMTX with only RTSP over TCP. Anyone may publish, and `user` may read."""
    settings = {"rtspAddress": f"{LOOPBACK}:{port}", "rtspTransports": ["tcp"], "paths": {"all_others": {}}}
    settings |= dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {"logLevel": "error"}
    settings["authInternalUsers"] = [
        {"user": "any", "permissions": [{"action": "publish"}]},
        {"user": user, "pass": password, "permissions": [{"action": "read"}]},
    ]
    (directory / "mediamtx.yml").write_text(json.dumps(settings))
    with subprocess.Popen(["mediamtx", "mediamtx.yml"], cwd=directory) as process:
        try:
            wait_until(lambda: is_port_open(port))
            yield
        finally:
            process.kill()


@contextmanager
def run_http_server(handle_request):
    """Yield the HOST:PORT of a server that calls `handle_request(handler)` for each GET."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(ConnectionError):
                handle_request(self)

        def send_body(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in ({"Content_Length": len(body)} | headers).items():
                if value is not None:
                    self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def expect_no_connection():
    """Yield the HOST:PORT of a listener, and assert that nothing has connected to it by the end of the block."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        yield f"{LOOPBACK}:{listener.getsockname()[1]}"
        listener.setblocking(False)
        with suppress(BlockingIOError):
            listener.accept()[0].close()
            raise AssertionError("an address that was not given on the command line was opened")
