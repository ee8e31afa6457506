"""`train --profile`: the time of a step, by phase and by operation."""

import time
from collections.abc import Iterator
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from fastvar.config.training import TrainConfig
from fastvar.data.batch import Batch
from fastvar.data.loader import ClipLoader
from fastvar.devices.distributed import SINGLE_PROCESS_GROUP
from fastvar.streams.stream import Stream
from fastvar.structures.samples import Dataset
from fastvar.training.gradient_trainer import create_training_loader, run_step
from fastvar.training.runtime import Runtime
from fastvar.training.step.train_step import TrainStep

_WARMUP_STEP_COUNT, _PROFILED_STEP_COUNT, _ROW_COUNT = 2, 3, 15
_PHASES = ("waiting for data", "forward", "backward", "clipping and optimizer")


def profile_steps(
    stream_name: str, stream: Stream, config: TrainConfig, dataset: Dataset, runtime: Runtime, trace_path: Path
) -> None:
    """Profile a few steps of a copy of `stream`, without CUDA graphs. Print a summary, and write `trace_path`."""
    device, on_gpu = runtime.device, runtime.device.type == "cuda"
    config = replace(config, cuda_graph=False, batch_size=max(1, config.batch_size // runtime.group.size))
    step = TrainStep(deepcopy(stream.network).to(device), config, device, runtime.dtype)
    loader = create_training_loader(stream, dataset, config.batch_size, 0, replace(runtime, group=SINGLE_PROCESS_GROUP))

    def run_steps(step_count: int) -> None:
        for _ in range(step_count):
            with record_function(_PHASES[0]):
                batch = next(batches)
            run_step(step, batch, config.batch_size)
        if on_gpu:
            torch.cuda.synchronize()

    with closing(_iterate_epochs(loader)) as batches:  # type: ignore[type-var]
        run_steps(_WARMUP_STEP_COUNT)
        with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu], acc_events=True) as profiler:
            start = time.perf_counter()
            run_steps(_PROFILED_STEP_COUNT)
            total_microseconds = (time.perf_counter() - start) * 1e6
    profiler.export_chrome_trace(str(trace_path))

    events = profiler.key_averages()
    phases = {
        event.key: event.cpu_time_total
        for event in events
        if event.key in _PHASES and event.device_type == DeviceType.CPU
    }
    operations = {
        event.key: event.self_device_time_total if on_gpu else event.self_cpu_time_total
        for event in events
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not event.is_user_annotation
    }
    slowest_operations = sorted(operations.items(), key=lambda entry: -entry[1])[:_ROW_COUNT]
    print(
        f"{stream_name}: {total_microseconds / _PROFILED_STEP_COUNT / 1000:.1f} ms a step; the trace is in {trace_path}"
    )
    for title, rows in (
        ("Phases, on the host", phases.items()),
        (f"Longest operations, on {device.type}", slowest_operations),
    ):
        print(title)
        for name, microseconds in rows:
            milliseconds = microseconds / _PROFILED_STEP_COUNT / 1000
            print(
                f"  {milliseconds:9.2f} ms {microseconds / total_microseconds:6.1%}  {name[:90]}",
                flush=True,
            )


def _iterate_epochs(loader: ClipLoader) -> Iterator[Batch]:
    for epoch in count():
        yield from loader.iterate_epoch(epoch)
