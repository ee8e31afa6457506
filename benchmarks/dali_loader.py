"""The baseline's data path: DALI decodes on NVDEC, then crops, resizes, flips and normalizes fastvar's clips."""

import itertools
import math
from functools import cache

import av
import numpy as np
import torch

from benchmarks.loaders import NORMALIZATION
from benchmarks.timing import DEVICE, ON_GPU
from fastvar.data.samplers import create_sample_random, make_plan, shuffle_sample_indices

# The decoding threads of one pipeline synchronize a shared CUDA stream after every frame, and its next batch waits for
# its slowest clip. So several small pipelines take turns, with more NVDEC sessions than an H100 has decoders.
PIPELINE_COUNT = 8 if ON_GPU else 2
CLIPS_PER_PIPELINE = 2  # and as many threads
MIN_MPEG4_PACKET_BYTES = 20  # shorter packets are placeholders, which may decode to no frame


def count_decodable_frames(paths):
    """Return the frame count of each of `paths` that DALI decodes correctly, by path. The others are left out.

    DALI returns the B-frames of an AVI in the wrong order, and stale pixels for a frame that only the header lists.
    """
    frame_counts = {}
    for path in paths:
        with av.open(str(path)) as container:
            stream = container.streams.video[0]
            sizes = [packet.size for packet in container.demux(stream) if packet.size]
            is_simple = stream.cctx.profile == "Simple Profile" and min(sizes) >= MIN_MPEG4_PACKET_BYTES
            if len(sizes) == stream.frames and (stream.cctx.name != "mpeg4" or is_simple):
                frame_counts[path] = stream.frames
    return frame_counts


def generate_plans(paths, frame_counts, data_config):
    """Yield (path, plan) in the order of a fastvar training loader with seed 0, for one epoch after another."""
    for epoch in itertools.count():
        for index in shuffle_sample_indices(len(paths), 0, epoch):
            path = paths[index]
            yield path, make_plan(frame_counts[path], 1.0, data_config, create_sample_random(0, epoch, index))


class DaliLoader:
    """Fills batches of `batch_size` clips of `side` × `side` from `plans`, an endless iterator of (path, plan)."""

    def __init__(self, plans, batch_size, side):
        self._part_size = math.gcd(batch_size, CLIPS_PER_PIPELINE)
        parts = (list(itertools.islice(plans, self._part_size)) for _ in itertools.count())
        pipelines = [
            _build_pipeline(itertools.islice(all_parts, index, None, PIPELINE_COUNT), self._part_size, side)
            for index, all_parts in enumerate(itertools.tee(parts, PIPELINE_COUNT))
        ]
        self._pipelines = itertools.cycle(pipelines)

    def read_into(self, clips):
        """Copy the next batch to `clips` [B, N, 3, side, side], on the current CUDA stream."""
        for part in clips.split(self._part_size):
            (output,) = next(self._pipelines).run()
            part.copy_(torch.from_dlpack(output.as_tensor()).movedim(-1, 2))


@cache
def _map_file(path):
    """Return the bytes of a file without copying them. The cache keeps them valid while DALI reads them."""
    return np.asarray(np.memmap(path, np.uint8, "c"))


def _build_pipeline(parts, batch_size, side):
    """Return a pipeline that makes one batch of each of `parts`, which are lists of `batch_size` (path, plan)."""
    from nvidia.dali import fn, pipeline_def, types

    file_parts, augmentation_parts = itertools.tee(parts)

    def read_files():
        return [_map_file(path) for path, _ in next(file_parts)]

    def read_augmentations():
        samples = []
        for _, plan in next(augmentation_parts):
            # DALI decodes from the first frame again for every repeated index, so it is given unique ones.
            frame_indices, order = (array.astype(np.int32) for array in np.unique(plan.indices, return_inverse=True))
            (view,) = plan.views
            box = np.array([[view.top, view.left], [view.bottom, view.right]], np.float32)  # left > right flips
            samples.append((frame_indices, order, *box))
        return tuple(map(list, zip(*samples, strict=True)))

    @pipeline_def(batch_size=batch_size, num_threads=batch_size, device_id=DEVICE.index, prefetch_queue_depth=3)
    def define_pipeline():
        encoded = fn.external_source(read_files, no_copy=True)
        frame_indices, order, roi_start, roi_end = fn.external_source(read_augmentations, num_outputs=4)
        placement = {"device": "mixed", "affine": False} if ON_GPU else {"device": "cpu"}
        frames = fn.decoders.video(encoded, frames=frame_indices, pad_mode="none", **placement)
        frames = fn.resize(frames, size=[side, side], roi_start=roi_start, roi_end=roi_end, roi_relative=True)
        frames = fn.sequence_rearrange(frames, new_order=order)
        mean, std = list(NORMALIZATION.mean), list(NORMALIZATION.std)
        return fn.crop_mirror_normalize(frames, mean=mean, std=std, output_layout="FHWC", dtype=types.FLOAT16)

    pipeline = define_pipeline()
    pipeline.build()
    return pipeline
