"""Writes one video's images. Decoding, solving and encoding overlap, with a bounded number of frames in memory."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastvar.denseflow.jobs import ExtractionJob
from fastvar.ops.tvl1.frames import resize_frame
from fastvar.optical_flow.batch_solver import FramePair, IndexPair
from fastvar.optical_flow.jpeg_codec import write_image
from fastvar.structures.samples import Sample
from fastvar.utils.errors import VideoError
from fastvar.video.factory import open_video
from fastvar.video.source import VideoSource

CHUNK_PIXELS = 16 * 340 * 256  # of flow in one solver request


@dataclass(frozen=True)
class ExtractionResult:
    """The result of one job."""

    job: ExtractionJob
    output_count: int = 0  # fields or frames written
    message: str = ""  # an error or a warning
    has_failed: bool = False


class FlowWriter:
    """Runs extraction jobs. Threads may share it.

    Args:
        submit_pairs: Takes P frame pairs and the flow bound, and returns a future of uint8 [P, 2, H, W].
        thread_count: The number of JPEG encoder threads.
        max_pending_chunks: The limit, over all jobs, on chunks that are decoded but not yet written.
    """

    def __init__(
        self,
        submit_pairs: Callable[[list[FramePair], float], Future[np.ndarray]],
        thread_count: int,
        max_pending_chunks: int,
    ) -> None:
        self._submit_pairs, self._max_pending_chunks = submit_pairs, max_pending_chunks
        self._chunk_semaphore = threading.Semaphore(max_pending_chunks)
        self._encoder_pool = ThreadPoolExecutor(thread_count, "fastvar-write")

    def close(self) -> None:
        """Wait for the encoder threads to exit."""
        self._encoder_pool.shutdown()

    def run_job(self, job: ExtractionJob, report_progress: Callable[[float], object]) -> ExtractionResult:
        """Write the files of `job`. `report_progress` receives the fraction of the video in each written chunk."""
        try:
            video, step = open_video(Sample(job.source)), abs(job.settings.step)
            output_count = len(video) - step
            if output_count < 1:
                return ExtractionResult(job, 0, f"has no flow, which requires at least {step + 1} frames")
            job.validate_output_directory()
            with job.stage_output(output_count) as directory:
                self._write_video(job, video, directory, lambda count: report_progress(count / output_count))
            return ExtractionResult(job, output_count, video.warning)
        except VideoError as error:
            message = error.reason
        except MemoryError:
            message = "its frames are too large for this machine's memory; downscale them with -ns"
        except OSError as error:
            message = f"could not be written to {job.output_directory}: {error.strerror or error}"
        return ExtractionResult(job, 0, message, has_failed=True)

    def _write_video(
        self, job: ExtractionJob, video: VideoSource, directory: Path, report_count: Callable[[int], object]
    ) -> None:
        size = job.settings.compute_output_size(video.width, video.height)
        pending: deque[Future[np.ndarray]] = deque()
        with ExitStack() as stack:
            stack.callback(wait, pending)  # also after a failure, so that no write follows the directory's removal
            append_preview = None
            if job.preview_path:
                from fastvar.optical_flow.visualization import open_preview_writer

                append_preview = stack.enter_context(open_preview_writer(job.preview_path, size, video.timestamps))

            def collect_chunks(max_pending: int) -> None:
                while pending and (len(pending) > max_pending or pending[0].done()):
                    fields = pending.popleft().result()
                    if append_preview:
                        append_preview(fields)
                    report_count(len(fields))

            # A negative step swaps the two frames. A step of 0 pairs each frame with itself, in RGB.
            start_index, step = 0, job.settings.step
            spans = [(index, index + step) for index in range(max(0, -step), len(video) - max(0, step))]
            for pairs in _iter_chunks(_iter_frame_pairs(video, spans, size, to_gray=step != 0)):
                pending.append(self._submit_chunk(job, directory, start_index, pairs))
                start_index += len(pairs)
                collect_chunks(self._max_pending_chunks)
            collect_chunks(0)

    def _submit_chunk(
        self, job: ExtractionJob, directory: Path, start_index: int, pairs: list[FramePair]
    ) -> Future[np.ndarray]:
        with ExitStack() as rollback:
            self._chunk_semaphore.acquire()
            rollback.callback(self._chunk_semaphore.release)
            images: Future[np.ndarray] = Future()
            if job.settings.step:
                images = self._submit_pairs(pairs, job.settings.bound)
            else:
                images.set_result(np.stack([frame[None] for frame, _ in pairs]))
            written = self._encoder_pool.submit(_write_chunk, job, directory, start_index, images)
            rollback.pop_all()
        written.add_done_callback(lambda _: self._chunk_semaphore.release())
        return written


def _iter_frame_pairs(
    video: VideoSource, spans: Sequence[IndexPair], size: tuple[int, int], to_gray: bool
) -> Iterator[FramePair]:
    """Yield the two frames of each of the increasing `spans`. Each frame is decoded and resized to `size` once."""
    pending_spans, indices = deque(spans), sorted({index for span in spans for index in span})
    buffered: dict[int, np.ndarray] = {}
    for index, (_, frame) in zip(indices, video.iter_frames(indices), strict=True):
        buffered = {key: value for key, value in buffered.items() if key >= min(pending_spans[0])}
        buffered[index] = resize_frame(frame.numpy(), size, to_gray)
        while pending_spans and max(pending_spans[0]) <= index:
            first, second = pending_spans.popleft()
            yield buffered[first], buffered[second]


def _iter_chunks(pairs: Iterable[FramePair]) -> Iterator[list[FramePair]]:
    chunk: list[FramePair] = []
    for pair in pairs:
        chunk.append(pair)
        if len(chunk) * pair[0].size >= CHUNK_PIXELS:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _write_chunk(job: ExtractionJob, directory: Path, start_index: int, images: Future[np.ndarray]) -> np.ndarray:
    bound = job.settings.bound if job.settings.step else None
    for index, field in enumerate(images.result(), start_index):
        for name, image in zip(job.settings.get_file_names(index), field, strict=True):
            write_image(directory / name, image, bound)
    return images.result()
