"""Starts the autotuner's server process and sends it requests."""

import atexit
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe

import torch

from fastvar.ops.tuning.tasks import Request, Result

STARTUP_TIMEOUT_SECONDS = 180
_SCRIPT = "import sys; sys.path[:] = sys.argv[3:]; from fastvar.ops.tuning.server import main; main(*sys.argv[1:3])"


class ServerProcess:
    """A handle of the server for `device`. The server exits with its workers when this process does."""

    def __init__(self, device: torch.device) -> None:
        self._connection, server_connection = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._owner_pid = os.getpid()
        descriptor = server_connection.fileno()
        with server_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SCRIPT, str(descriptor), str(device), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[descriptor],
                env=os.environ | {"OMP_NUM_THREADS": "1", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"},
                start_new_session=True,  # Ctrl-C reaches only this process
            )
        atexit.register(self.close)

    def start_workers(self, worker_count: int) -> None:
        """Return at once. Workers open the device in the background."""
        with suppress(OSError):  # the next request reports it
            self._connection.send(Request([], worker_count, STARTUP_TIMEOUT_SECONDS))

    def run_tasks(self, request: Request) -> Iterator[tuple[int, Result]]:
        """Yield each task's index and result, as they finish. Raises OSError if the server exits or does not reply."""
        with suppress(OSError):
            self._connection.send(request)
        for _ in request.tasks:
            if not self._connection.poll(STARTUP_TIMEOUT_SECONDS + 2 * request.timeout_seconds):
                raise TimeoutError("the autotuner's process does not respond")
            try:
                reply = self._connection.recv()
            except (EOFError, OSError) as error:
                self._log.seek(0)
                last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise OSError(f"the autotuner's process exited: {last_line or 'no output'}") from error
            yield reply

    def stop_workers(self) -> None:
        """Wait until the workers have exited and released their GPU memory."""
        with suppress(OSError, EOFError):
            self._connection.send(None)
            if self._connection.poll(STARTUP_TIMEOUT_SECONDS):
                self._connection.recv()

    def close(self) -> None:
        """Kill the server and its workers. It does nothing in a forked child."""
        atexit.unregister(self.close)
        if os.getpid() == self._owner_pid and not self._connection.closed:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._connection.close()
            self._log.close()
