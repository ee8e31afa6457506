"""Processes that decode and encode for one solver, since a GPU solves faster than one interpreter does either."""

import multiprocessing
import signal
import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

import numpy as np
import torch

from fastvar.denseflow.jobs import ExtractionJob
from fastvar.denseflow.writer import ExtractionResult, FlowWriter
from fastvar.optical_flow.batch_solver import FramePair, submit_pairs

MAX_PENDING_CHUNKS = 8  # for each process


class WorkerProcess:
    """A `FlowWriter` in a child process, whose pairs this process solves on `device`.

    Messages go through a pipe, and pixels through a socket, which avoids a copy in this process.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._reply_thread = ThreadPoolExecutor(1)
        self._start_process()

    def _start_process(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "fastvar.video.file_source", "fastvar.video.indexer"])
        (self._pipe, child_pipe), (self._socket, child_socket) = context.Pipe(), socket.socketpair()
        with child_pipe, child_socket:
            self.process = context.Process(target=_serve_jobs, args=(child_pipe, child_socket), daemon=True)
            self.process.start()

    def _stop_process(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._pipe.close()
        self.process.join()
        self._reply_thread.submit(self._socket.close).result()

    def close(self) -> None:
        """Disconnect from the child process, and wait for it to exit."""
        self._stop_process()
        self._reply_thread.shutdown()

    def run_job(self, job: ExtractionJob, report_progress: Callable[[float], object]) -> ExtractionResult:
        """Like `FlowWriter.run_job`. If the child process dies, `job` fails and the process is restarted."""
        replies: list[Future[None]] = []
        try:
            self._pipe.send(job)
            while not isinstance(message := self._pipe.recv(), ExtractionResult):
                if isinstance(message, float):
                    report_progress(message)
                else:
                    pairs = [(first, second) for first, second in _receive_array(self._socket, message)]
                    fields = submit_pairs(pairs, job.settings.bound, self._device)
                    replies.append(self._reply_thread.submit(self._send_fields, fields))
        except (EOFError, ConnectionError):
            self._stop_process()
            reason = f"its worker process exited with status {self.process.exitcode}"
            message = ExtractionResult(job, 0, reason, has_failed=True)
            self._start_process()
        for reply in replies:
            reply.result()  # a solver error ends the command, and is not attributed to the video
        return message

    def _send_fields(self, fields: Future[np.ndarray]) -> None:
        with suppress(OSError):  # the child process has exited, which `run_job` detects
            if fields.exception():
                self._socket.shutdown(socket.SHUT_RDWR)
            else:
                self._socket.sendall(fields.result().data)
        fields.result()


def _serve_jobs(pipe: Connection, pixel_socket: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent closes the connection instead
    receiver_thread = ThreadPoolExecutor(1)

    def submit_to_parent(pairs: list[FramePair], _bound: float) -> Future[np.ndarray]:
        frames: np.ndarray = np.array(pairs)
        pipe.send(frames.shape)
        pixel_socket.sendall(frames.data)
        return receiver_thread.submit(_receive_array, pixel_socket, frames.shape)

    writer = FlowWriter(submit_to_parent, thread_count=2, max_pending_chunks=MAX_PENDING_CHUNKS)
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(writer.run_job(pipe.recv(), pipe.send))


def _receive_array(pixel_socket: socket.socket, shape: tuple[int, ...]) -> np.ndarray:
    array = np.empty(shape, np.uint8)
    unfilled = array.data.cast("B")
    while unfilled:
        if not (byte_count := pixel_socket.recv_into(unfilled, 0, socket.MSG_WAITALL)):
            raise EOFError
        unfilled = unfilled[byte_count:]
    return array
