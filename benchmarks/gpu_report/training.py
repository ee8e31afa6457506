"""Stages that time a model's training step, alone and from video files to weight updates.

fastvar and each baseline have a process of their own, so they share no cuDNN plans, NVDEC sessions or memory pools.
"""

import itertools
import time
from collections import deque
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks import loaders
from benchmarks.dali_loader import DaliLoader, count_decodable_frames, generate_plans
from benchmarks.gpu_report.utilization import average_utilization, get_gpu_uuid, sample_utilization
from benchmarks.gpu_report.worker import release_gpu_memory
from benchmarks.lower_bound import record_convolutions
from benchmarks.result_files import get_value
from benchmarks.timing import (
    DEVICE,
    DTYPE,
    ON_GPU,
    format_dtype,
    synchronize,
    time_interleaved,
    warm_up_for_capture,
    wrap_in_cuda_graph,
)
from benchmarks.trainers import CLASSES, Case, TrainStepBenchmark
from benchmarks.videos import get_camera_videos, get_small_videos, get_tiny_videos
from fastvar.streams.stream import Stream
from fastvar.structures.samples import Dataset, Sample
from fastvar.training.gradient_trainer import create_training_loader
from fastvar.training.runtime import Runtime
from fastvar.video.index_cache import index_videos

PAPER_CASES = {"mcn": (16, 16), "mdf": (8, 17)}  # videos per batch and frames per clip
EPOCH_SIZE = 9537  # the videos of UCF101's first training list
CHECKED_CLIP_COUNT = 2
MAX_PIXEL_ERROR = 4.0  # mean absolute difference from PyAV's frames resized by PyTorch, in levels of 255
# Steady-state timing of a loader: (seconds, batches), of which both must pass.
WARM_UP = (1.0, 3)
TIMED = (3.0, 8)


def get_batch_size(config_name):
    """Return the paper's batch size, or less on a GPU whose memory does not hold the vanilla step."""
    memory_gib = torch.cuda.get_device_properties(DEVICE).total_memory >> 30
    halving_count = 0 if memory_gib >= 30 else 1 if memory_gib >= 14 else 2
    return PAPER_CASES[config_name][0] >> halving_count


def create_benchmark(context, config_name, kernels):
    if context.tiny:
        case = Case(config_name, 2, 4, 64, width=0.125)
    else:
        case = Case(config_name, get_batch_size(config_name), PAPER_CASES[config_name][1])
    context.update(case=str(case), dtype=format_dtype(DTYPE))
    return TrainStepBenchmark(case, kernels)


@dataclass
class VideoSet:
    """The files that both sides train on, and the first clips that they must make of them."""

    description: str
    paths: list  # one epoch, in which the files repeat
    frame_counts: dict
    expected_clips: torch.Tensor  # uint8 [CHECKED_CLIP_COUNT, N, 3, H, W]

    def measure_pixel_error(self, clips):
        """Return the largest mean absolute error of a checked clip of the first batch `clips`, in levels of 255."""
        pixels = clips[:CHECKED_CLIP_COUNT].float().cpu() * loaders.STD + loaders.MEAN
        return round((pixels - self.expected_clips).abs().flatten(1).mean(1).max().item(), 2)


def create_video_sets(context, benchmark):
    """Return a `VideoSet` for each measurement name."""
    video_sets = {}
    for name, get_videos in (("files_1080p", get_camera_videos), ("files_ucf101", get_small_videos)):
        description, paths = get_tiny_videos() if context.tiny else get_videos()
        frame_counts = count_decodable_frames(paths)
        paths = list(itertools.islice(itertools.cycle(frame_counts), EPOCH_SIZE))
        plans = itertools.islice(generate_plans(paths, frame_counts, benchmark.data_config), CHECKED_CLIP_COUNT)
        clips = torch.stack([loaders.load_with_pyav(path, plan, benchmark.case.side) for path, plan in plans])
        video_sets[name] = VideoSet(f"{len(frame_counts)} files, {description}", paths, frame_counts, clips)
    return video_sets


def time_step(context, function):
    return time_interleaved({"step": function}, 1 if context.tiny else 3, sample_seconds=0.25)["step"]


def time_training(context, train_batch, batch_size):
    """Return the steady-state videos per second of `train_batch`, and the load on the CPU, the GPU and NVDEC."""

    def train(min_seconds, min_batch_count):
        if context.tiny:
            min_seconds, min_batch_count = 0, 1
        synchronize()
        start, cpu_start, batch_count, events = time.perf_counter(), time.process_time(), 0, deque()
        while batch_count < min_batch_count or time.perf_counter() - start < min_seconds:
            train_batch()
            batch_count += 1
            if ON_GPU:  # like the train command, stay at most two steps ahead of the GPU
                events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)))
                if len(events) > 2:
                    events.popleft().synchronize()
        synchronize()
        seconds = time.perf_counter() - start
        return {
            "videos_per_second": batch_count * batch_size / seconds,
            "batch_count": batch_count,
            "cpu_cores_used": round((time.process_time() - cpu_start) / seconds, 1),
        }

    train(*WARM_UP)
    with sample_utilization(get_gpu_uuid()) as samples:
        values = train(*TIMED)
    return values | average_utilization(samples)


def measure_files_to_weights(context, benchmark, step, video_sets, open_trainer):
    """Time `step` fed from each of `video_sets` by `open_trainer`: `open_fastvar_trainer` or `open_dali_trainer`."""

    def measure(video_set, values):
        with open_trainer(video_set) as (first_clips, train_batch):
            values |= {"videos": video_set.description, "pixel_error": video_set.measure_pixel_error(first_clips)}
            values |= time_training(context, train_batch, benchmark.case.videos)
        assert values["pixel_error"] < MAX_PIXEL_ERROR, (
            f"the clips differ from PyAV's by {values['pixel_error']} levels"
        )
        step.check_weights()

    for name, video_set in video_sets.items():
        with context.measure(name) as values:
            measure(video_set, values)
        release_gpu_memory()  # destroys the loader, whose prefetching must end before the next measurement


def measure_fastvar(context, config_name):
    benchmark = create_benchmark(context, config_name, "fused")
    step = benchmark.create_fastvar_step()
    with context.lock_gpu():
        step()  # tunes the kernels; the graph, which holds memory, is captured later
        benchmark.check_logits()
    video_sets = create_video_sets(context, benchmark)
    for video_set in video_sets.values():
        index_videos(video_set.frame_counts)
    context.wait_for_turn()

    with context.measure("step") as values:
        benchmark.warm_up(step)
        values["seconds"] = time_step(context, step)
        values["cuda_graph"] = bool(step.update.graphs and step.update.graphs.captured)
        values["recomputes_activations"] = step.update.recomputes_activations
        step.check_weights()
    measure_files_to_weights(context, benchmark, step, video_sets, partial(open_fastvar_trainer, benchmark, step))


@contextmanager
def open_fastvar_trainer(benchmark, step, video_set):
    """Yield the first batch's clips from the train command's loader, and a function that trains on the next batch."""
    samples = [Sample(path, index % CLASSES) for index, path in enumerate(video_set.paths)]
    stream = Stream(benchmark.model_config, benchmark.data_config, loaders.NORMALIZATION, step.model)
    dataset = Dataset([str(label) for label in range(CLASSES)], samples, [], [])
    loader = create_training_loader(stream, dataset, benchmark.case.videos, 0, Runtime(DEVICE, DTYPE))
    with closing(loader.iterate_epoch(0)) as batches:

        def train_batch():
            batch = next(batches)
            assert not batch.skipped, f"the loader skipped a video: {batch.skipped[0].reason}"
            step(batch.source, batch.labels)

        yield next(batches).clips, train_batch


def measure_compiled(context, config_name):
    """The tuned baseline: mixed precision, channels-last, cudnn.benchmark, torch.compile and a CUDA graph."""
    from torch._dynamo.utils import counters
    from torch._functorch import config as functorch_config

    if hasattr(functorch_config, "force_non_lazy_backward_lowering"):  # compile both passes before waiting for the GPU
        functorch_config.force_non_lazy_backward_lowering = True
    torch.backends.cudnn.benchmark = True
    benchmark = create_benchmark(context, config_name, "reference")
    step = benchmark.create_tuned_step(compiled=ON_GPU)  # a tiny run on the CPU would spend minutes in the C++ compiler
    with context.lock_gpu(after_compile=True), context.measure("first_step") as values:
        warm_up_for_capture(step)
        values |= {"seconds": context.get_active_seconds(), "cached": counters["inductor"]["fxgraph_cache_hit"] > 0}
    if "seconds" not in values:
        return
    video_sets = create_video_sets(context, benchmark)
    context.wait_for_turn()

    replay = wrap_in_cuda_graph(step)
    with context.measure("step") as values:
        values["seconds"] = time_step(context, replay)
        step.check_weights()
    measure_files_to_weights(context, benchmark, step, video_sets, partial(open_dali_trainer, benchmark, replay))


def measure_eager(context, config_name):
    """Vanilla PyTorch, the convolutions alone, and the tuned baseline without torch.compile."""
    torch.backends.cudnn.benchmark = True
    benchmark = create_benchmark(context, config_name, "reference")
    vanilla_step, step = benchmark.create_vanilla_step(), benchmark.create_tuned_step(compiled=False)

    def create_convolutions():
        return record_convolutions(step.model, benchmark.clips, DTYPE)[0]

    for function in (step, lambda: create_convolutions()(), vanilla_step):  # cuDNN chooses its algorithms
        with context.lock_gpu():
            warm_up_for_capture(function)
    video_sets = create_video_sets(context, benchmark)
    context.wait_for_turn()

    with context.measure("vanilla_step") as values:
        values["seconds"] = time_step(context, vanilla_step)
        vanilla_step.check_weights()
    release_gpu_memory()
    with context.measure("convolutions") as values:
        values["seconds"] = time_step(context, wrap_in_cuda_graph(create_convolutions()))
    release_gpu_memory()
    replay = wrap_in_cuda_graph(step)
    with context.measure("step") as values:
        values["seconds"] = time_step(context, replay)
        step.check_weights()
    compiled_seconds = get_value(context.read_results(), f"{config_name}-compiled", "step", "seconds")
    if compiled_seconds is None or values.get("seconds", compiled_seconds) < compiled_seconds:
        measure_files_to_weights(context, benchmark, step, video_sets, partial(open_dali_trainer, benchmark, replay))


@contextmanager
def open_dali_trainer(benchmark, replay, video_set):
    """Yield the first batch's clips from DALI, and a function that trains on the next batch.

    `replay` reads `benchmark.clips`. Its graph was captured before any DALI thread existed.
    """
    plans = generate_plans(video_set.paths, video_set.frame_counts, benchmark.data_config)
    loader = DaliLoader(plans, benchmark.case.videos, benchmark.case.side)

    def train_batch():
        loader.read_into(benchmark.clips)
        replay()

    loader.read_into(benchmark.clips)
    yield benchmark.clips, train_batch
