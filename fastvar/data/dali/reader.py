"""Reads RGB clips with the DALI pipeline, and falls back to the CPU where it fails."""

import itertools
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fastvar.data.cpu_reader import CpuClipReader, render_clip
from fastvar.data.dali.agreement import find_pipeline_error
from fastvar.data.dali.balance import DecoderBalancer
from fastvar.data.dali.graph import MAX_BATCH_SIZE, PipelineSettings
from fastvar.data.dali.inputs import ClipInputs, create_decoded_inputs, create_encoded_inputs
from fastvar.data.dali.nvdec import count_decoded_bytes, get_nvdec
from fastvar.data.dali.pipeline import (
    PipelineError,
    get_device_error,
    record_device_error,
    run_pipeline,
    use_output_stream,
)
from fastvar.data.dali.policy import MIN_NVDEC_SIDE, allows_nvdec, report_unusable
from fastvar.data.dali.remux import find_packet_runs
from fastvar.data.reader import BatchBuilder, PlannedClip, ReaderSettings
from fastvar.data.samplers import ClipPlan, deduplicate_indices
from fastvar.devices.cuda_runtime import record_stream_use, wait_for_stream
from fastvar.structures.samples import Problem
from fastvar.utils.errors import VideoError
from fastvar.utils.thread_pool import DaemonThreadPool
from fastvar.video.file_source import VideoFileSource
from fastvar.video.nvdec_format import has_nvdec_format
from fastvar.video.source import VideoSource

GPU_CONCURRENCY = 3  # batches in pipelines at once, since one batch's clips do not fill a GPU's decoders

_pool_lock = threading.Lock()
_verification_lock = threading.Lock()
_verified: set[PipelineSettings] = set()


@dataclass
class ClipRequest:
    """A clip for the pipeline to render.

    Attributes:
        pixel_count: The number of pixels that are decoded for it, or 0 if decoders are not being balanced.
        decoded_bytes: The device memory that DALI's decoder allocates for it.
    """

    video: VideoSource
    plan: ClipPlan
    inputs: ClipInputs
    pixel_count: int = 0
    decoded_bytes: int = 0


class DaliClipReader(CpuClipReader):
    """The `ClipReader` that renders on the device. It is cheap to create: pipelines and their threads are global."""

    def __init__(self, settings: ReaderSettings) -> None:
        super().__init__(settings)
        config, device = settings.config, settings.device
        self.config, self.device, self.training = config, device, settings.training
        is_half = device.type == "cuda" and settings.dtype.itemsize == 2  # DALI has no bfloat16
        output_dtype = torch.float16 if is_half else torch.float32
        self.pipeline_settings = PipelineSettings(
            device, config.crop_size, self.clips_shape[0], settings.normalization, output_dtype
        )
        self.async_batch_count = GPU_CONCURRENCY if device.type == "cuda" else 1
        self.nvdec = get_nvdec(device)
        with _pool_lock:
            self.pool = _get_pool(device, self.async_batch_count)
        is_balanced = self.training and config.backend == "auto" and config.nvdec_share == "auto"
        self.balancer = DecoderBalancer(settings.worker_count, self.async_batch_count) if is_balanced else None
        self.start_warm_up()

    @property
    def is_usable(self) -> bool:
        """False once DALI has failed on this device for a reason other than decoding."""
        if error_message := get_device_error(self.device):
            report_unusable(self.config, self.training, error_message)
        return not error_message

    def start_warm_up(self) -> None:
        """Import DALI, and build and verify a pipeline, in the background."""
        if self.device.type == "cuda" and self.pipeline_settings not in _verified:
            self.pool.submit(self._verify_pipeline)

    def create_builder(self, row_count: int, problems: dict[int, Problem]) -> BatchBuilder:
        """See `ClipReader.create_builder`. Once DALI has failed, it is the CPU's builder."""
        if self.is_usable and row_count:
            return _DaliBatchBuilder(self, problems)
        return super().create_builder(row_count, problems)

    def create_request(self, clip: PlannedClip) -> ClipRequest:
        """Select the decoder for `clip`, then remux or decode its frames. Raises VideoError."""
        video, plan, random, _ = clip
        if not isinstance(video, VideoFileSource) or video.buffered_frames:  # a timeline's windows are already decoded
            return self._decode_on_cpu(clip)
        frame_indices = np.add(deduplicate_indices(plan)[0], video.frame_offset)
        codec = video.frame_index.codec_parameters
        is_large = min(codec.width, codec.height) >= MIN_NVDEC_SIDE
        pixel_count = 0
        if random is None:
            prefers_nvdec = is_large and allows_nvdec(self.config)
        elif self.balancer:
            packet_count = sum(last - first + 1 for first, last in find_packet_runs(video.frame_index, frame_indices))
            pixel_count = max(1, packet_count) * codec.width * codec.height
            prefers_nvdec = self.balancer.assign_clip(pixel_count, is_large and has_nvdec_format(video.frame_index))
        else:
            prefers_nvdec = self.config.backend == "dali" or random.random() < float(self.config.nvdec_share)
        if prefers_nvdec and (encoded := self.nvdec.encode_clip(video, frame_indices)):
            bgr = self.settings.normalization.bgr
            inputs = create_encoded_inputs(encoded, codec, plan, self.config.crop_size, bgr, self.device)
            return ClipRequest(video, plan, inputs, pixel_count, count_decoded_bytes(video, len(frame_indices)))
        start = time.perf_counter()
        request = self._decode_on_cpu(clip)
        if self.balancer:
            self.balancer.record_cpu_clip(pixel_count, time.perf_counter() - start)
        return request

    def render_requests(self, requests: Sequence[ClipRequest]) -> tuple[Tensor, dict[int, Problem]]:
        """Return the finished clips [len(requests), views, N, H, W, 3], and the problems of the undefined rows."""
        self._verify_pipeline()
        with use_output_stream(self.device):
            clips = torch.empty((len(requests), *self.clips_shape), dtype=self.settings.dtype, device=self.device)
        problems = {}
        for first, stop in self._split_runs(requests):
            if self._try_run(requests[first:stop], clips[first:stop]):
                continue
            for index in range(first, stop):
                try:
                    self._render_with_fallback(requests[index], clips[index : index + 1])
                except VideoError as error:
                    problems[index] = Problem(error.path, error.reason)
        return clips, problems

    def _decode_on_cpu(self, clip: PlannedClip) -> ClipRequest:
        bgr = self.settings.normalization.bgr
        inputs = create_decoded_inputs(clip.decode_frames(), clip.plan, self.config.crop_size, bgr)
        return ClipRequest(clip.source, clip.plan, inputs)

    def _verify_pipeline(self) -> None:
        with _verification_lock:
            if self.pipeline_settings not in _verified and not get_device_error(self.device):
                if error_message := find_pipeline_error(self.pipeline_settings):
                    record_device_error(self.device, error_message)
                _verified.add(self.pipeline_settings)

    def _split_runs(self, requests: Sequence[ClipRequest]) -> Iterator[tuple[int, int]]:
        """Yield ranges of `requests` that fit one run of a pipeline."""
        first = byte_count = 0
        for index, request in enumerate(requests):
            is_too_large = byte_count and byte_count + request.decoded_bytes > self.nvdec.max_run_bytes
            if index - first == MAX_BATCH_SIZE or (is_too_large and request.decoded_bytes):
                yield first, index
                first, byte_count = index, 0
            byte_count += request.decoded_bytes
        if requests:
            yield first, len(requests)

    def _try_run(self, requests: Sequence[ClipRequest], out: Tensor) -> bool:
        if get_device_error(self.device) or any(self._is_rejected(request) for request in requests):
            return False
        try:
            seconds = run_pipeline(self.pipeline_settings, [request.inputs for request in requests], out)
        except PipelineError:
            return False
        if self.balancer and (pixel_count := sum(request.pixel_count for request in requests)):
            self.balancer.record_nvdec_run(pixel_count, seconds)
        return True

    def _is_rejected(self, request: ClipRequest) -> bool:
        video = request.video
        return request.inputs.is_encoded and isinstance(video, VideoFileSource) and self.nvdec.is_rejected(video)

    def _render_with_fallback(self, request: ClipRequest, out: Tensor) -> None:
        """Try DALI's decoder, then the CPU's decoder with the pipeline, then the CPU alone."""
        video, plan = request.video, request.plan
        if request.inputs.is_encoded and isinstance(video, VideoFileSource) and not get_device_error(self.device):
            if not self.nvdec.is_rejected(video):
                try:
                    run_pipeline(self.pipeline_settings, [request.inputs], out)
                    return
                except PipelineError as error:
                    self.nvdec.reject_stream(video, str(error))
            request = self._decode_on_cpu(PlannedClip(video, plan))
        if self.is_usable:
            try:
                run_pipeline(self.pipeline_settings, [request.inputs], out)
                return
            except PipelineError as error:
                report_unusable(self.config, self.training, record_device_error(self.device, str(error)))
        clip = torch.empty(out.shape[1:], dtype=out.dtype, device="cpu")
        render_clip(PlannedClip(video, plan), self.settings.normalization, clip)
        with use_output_stream(self.device):
            out.copy_(clip)
            wait_for_stream(self.device)


class _DaliBatchBuilder(BatchBuilder):
    def __init__(self, reader: DaliClipReader, problems: dict[int, Problem]) -> None:
        self._reader, self._problems = reader, problems
        self._requests: dict[int, ClipRequest] = {}
        self._rendered_rows: list[int] = []
        self._clips: Tensor | None = None

    def add_clip(self, row: int, clip: PlannedClip) -> None:
        self._requests[row] = self._reader.create_request(clip)

    def start_rendering(self, jobs: Sequence[Future[None]]) -> list[Future[None]]:
        result: Future[None] = Future()
        finished_counts, job_count, pending_jobs = itertools.count(1), len(jobs), [list(jobs)]

        def count_job(_: Future[None]) -> None:
            if next(finished_counts) == job_count:
                # Emptying the list ends the reference cycle through the callbacks, so that memory is freed at once.
                self._reader.pool.submit(self._render_batch, pending_jobs.pop(), result)

        for job in jobs:
            job.add_done_callback(count_job)
        if not jobs:
            self._render_batch([], result)
        return [result]

    def collect_clips(self, rows: list[int]) -> Tensor:
        clips = self._clips
        assert clips is not None
        record_stream_use(clips)  # it was allocated on the output stream
        if rows != self._rendered_rows:
            clips = clips[[self._rendered_rows.index(row) for row in rows]]
        return clips.flatten(0, 1).movedim(-1, 2)

    def _render_batch(self, jobs: Sequence[Future[None]], result: Future[None]) -> None:
        try:
            for job in jobs:
                job.result()  # raises for the cancelled jobs of an abandoned epoch
            rows = self._rendered_rows = sorted(self._requests)
            self._clips, problems = self._reader.render_requests([self._requests.pop(row) for row in rows])
            self._problems.update({rows[index]: problem for index, problem in problems.items()})
            result.set_result(None)
        except BaseException as error:
            result.set_exception(error)


@cache
def _get_pool(device: torch.device, thread_count: int) -> DaemonThreadPool:
    return DaemonThreadPool(thread_count, "fastvar-dali")


os.register_at_fork(after_in_child=_get_pool.cache_clear)  # threads are not inherited
