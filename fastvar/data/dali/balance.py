"""Divides decoding between NVDEC and the CPU in proportion to their measured throughputs."""

import threading

MAX_CREDIT_CLIPS = 8  # the maximum number of consecutive clips that NVDEC gets after files that it could not decode


class _Throughput:
    """An exponentially weighted ratio of decoded pixels to seconds."""

    def __init__(self, decay: float) -> None:
        self.decay, self.pixel_count, self.seconds = decay, 0.0, 0.0

    def add_measurement(self, pixel_count: float, seconds: float) -> None:
        """Decay the totals, then add `pixel_count` and `seconds`."""
        self.pixel_count, self.seconds = (
            self.pixel_count * self.decay + pixel_count,
            self.seconds * self.decay + seconds,
        )


class DecoderBalancer:
    """Assigns clips so that both decoders need the same time for their parts."""

    def __init__(self, worker_count: int, pipeline_count: int) -> None:
        """`worker_count` threads decode on the CPU at once, and `pipeline_count` pipelines on NVDEC."""
        self._worker_count, self._pipeline_count = worker_count, pipeline_count
        self._cpu, self._nvdec = _Throughput(0.97), _Throughput(0.7)  # measured for each clip, and for each run
        self._credit = 0.0  # pixels that are due to NVDEC
        self._lock = threading.Lock()

    @property
    def nvdec_fraction(self) -> float:
        """NVDEC's fraction of the total throughput; a half until both decoders have been measured."""
        if not (self._cpu.seconds and self._nvdec.seconds):
            return 0.5
        cpu, nvdec = self._cpu.pixel_count / self._cpu.seconds, self._nvdec.pixel_count / self._nvdec.seconds
        return nvdec / (nvdec + cpu)

    def assign_clip(self, pixel_count: float, is_eligible: bool) -> bool:
        """Account for a clip that decodes `pixel_count` pixels, and return whether NVDEC is to decode it."""
        with self._lock:
            self._credit += pixel_count * self.nvdec_fraction
            if is_eligible and self._credit >= pixel_count / 2:
                self._credit = min(self._credit, MAX_CREDIT_CLIPS * pixel_count) - pixel_count
                return True
            return False

    def record_cpu_clip(self, pixel_count: float, seconds: float) -> None:
        """Record that one thread decoded `pixel_count` pixels in `seconds`."""
        with self._lock:
            self._cpu.add_measurement(pixel_count, seconds / self._worker_count)

    def record_nvdec_run(self, pixel_count: float, seconds: float) -> None:
        """Record that one pipeline decoded `pixel_count` pixels in `seconds`."""
        with self._lock:
            self._nvdec.add_measurement(pixel_count, seconds / self._pipeline_count)
