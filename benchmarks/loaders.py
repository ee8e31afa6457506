"""Baseline clip loaders, each at its best settings.

A baseline takes a path and a plan, and returns uint8 [N, 3, 224, 224]. It is given the frame indices, so it never
counts frames, and its clips stay bytes until they are normalized.
"""

import warnings
from functools import cache

import av
import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader

from fastvar.config.data import DataConfig
from fastvar.data.loader import ClipLoader
from fastvar.data.samplers import create_sample_random, make_plan, shuffle_sample_indices
from fastvar.structures.normalization import Normalization
from fastvar.structures.samples import Sample
from fastvar.video.factory import open_video
from fastvar.video.index_cache import index_videos

NORMALIZATION = Normalization((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
MEAN, STD = (torch.tensor(values).view(3, 1, 1) for values in (NORMALIZATION.mean, NORMALIZATION.std))


def augment_frames(frames, plan, side=224):
    """Crop, resize and flip uint8 `frames` [N, 3, H, W], with the operators that torchvision calls for bytes."""
    (view,), (height, width) = plan.views, frames.shape[2:]
    left, right = sorted((round(view.left * width), round(view.right * width)))
    top, bottom = round(view.top * height), round(view.bottom * height)
    clip = interpolate(frames[..., top:bottom, left:right], (side, side), mode="bilinear", antialias=True)
    return clip.flip(-1) if view.is_flipped else clip


def normalize_clips(clips, dtype=torch.float32):
    """Normalize `clips` [..., 3, H, 224] along whole rows, as torch does not vectorize three interleaved channels."""
    rows = clips.movedim(-3, -1).flatten(-2)
    scale, shift = get_row_normalization(clips.device)
    out = torch.addcmul(shift, rows, scale, out=torch.empty(rows.shape, dtype=dtype, device=clips.device))
    return out.unflatten(-1, (-1, 3)).movedim(-1, -3)


@cache
def get_row_normalization(device):
    return [values.flatten().repeat(224).to(device) for values in (1 / STD, -MEAN / STD)]


def load_with_pyav(path, plan, side=224):
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = {}
        for index, frame in zip(range(max(plan.indices) + 1), container.decode(video=0), strict=False):
            if index in plan.indices:
                frames[index] = frame.to_ndarray(format="rgb24", threads=1)
    clip = torch.from_numpy(np.stack([frames[index] for index in plan.indices]))
    return augment_frames(clip.permute(0, 3, 1, 2), plan, side)


def load_with_torchcodec(path, plan, transforms=None):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(str(path), seek_mode="approximate", num_ffmpeg_threads=1, transforms=transforms)
    return augment_frames(decoder.get_frames_at(plan.indices).data, plan)


def load_with_torchcodec_resizing(path, plan):
    from torchcodec.transforms import Resize

    return load_with_torchcodec(path, plan, [Resize(plan.size[::-1])])


def load_with_decord(path, plan):
    import decord

    reader = decord.VideoReader(str(path), width=plan.size[0], height=plan.size[1], num_threads=1)
    return augment_frames(torch.from_numpy(reader.get_batch(plan.indices).asnumpy()).permute(0, 3, 1, 2), plan)


def load_with_jpeg(directory, plan):
    from torchvision.io import decode_jpeg, read_file

    frames = decode_jpeg([read_file(str(directory / f"img_{index + 1:05}.jpg")) for index in plan.indices])
    return augment_frames(torch.stack([frame.permute(1, 2, 0) for frame in frames]).permute(0, 3, 1, 2), plan)


def list_video_baselines(path, large=False):
    """Return the installed baselines that can open `path`, by name. `large` adds resizing inside the decoder."""
    baselines = {"torchcodec": load_with_torchcodec, "decord": load_with_decord}
    if large:
        baselines["torchcodec, resizing"] = load_with_torchcodec_resizing
    return {name: baseline for name, baseline in baselines.items() if _can_load(name, baseline, path)}


def _can_load(name, baseline, path):
    try:
        baseline(path, make_plan(1, 1.0, DataConfig()))
    except (ImportError, RuntimeError, OSError) as error:  # torchcodec raises the last two without a system FFmpeg
        warnings.warn(f"{name} is left out: {str(error)[:100]}", stacklevel=1)
        return False
    return True


def write_jpegs(path, directory, quality=75):
    """Write the frames of the video `path` as JPEG files of at most 340×256, and return `directory`."""
    directory.mkdir(parents=True)
    for index, (_, frame) in enumerate(open_video(Sample(path)).iter_frames(), 1):
        image = Image.fromarray(frame.numpy())
        image = image.resize((340, 256), Image.Resampling.BILINEAR) if image.height > 256 else image
        image.save(directory / f"img_{index:05}.jpg", quality=quality)
    return directory


def create_fastvar_loader(paths, device="cpu", dtype=torch.float32, batch_size=4, **settings):
    samples, config = [Sample(path) for path in paths], DataConfig(**settings)
    return ClipLoader(samples, config, NORMALIZATION, training=True, batch_size=batch_size, device=device, dtype=dtype)


def create_plans(paths):
    """Return (path index, plan) in the order of the first epoch of `create_fastvar_loader(paths)`."""
    indices = index_videos(paths)
    return [
        (index, make_plan(indices[paths[index]].frame_count, 1.0, DataConfig(), create_sample_random(0, 0, index)))
        for index in shuffle_sample_indices(len(paths), 0, 0)
    ]


def create_checked_epoch(baseline, sources, plans, loader, max_pixel_error=6):
    """Check that `baseline` makes the clips of `loader`, and return a function that runs one epoch of it."""
    fastvar_clips = (clip for batch in loader.iterate_epoch(0) for clip in batch.clips)
    errors = [
        ((normalize_clips(baseline(sources[index], plan)) - clip.cpu()) * STD).abs().mean()
        for (index, plan), clip in zip(plans[:8], fastvar_clips, strict=False)
    ]
    assert (
        np.median(errors) < max_pixel_error
    )  # the median, since some baselines return neighboring frames in some files

    def epoch():
        for index, plan in plans:
            normalize_clips(baseline(sources[index], plan))

    return epoch


def create_data_loader(paths, loader, batch_size, dtype, workers):
    """Return the name of the best installed baseline, and its batches of the clips of `loader`, on the same device."""
    name, baseline = next(iter(list_video_baselines(paths[0]).items()), ("PyAV", load_with_pyav))
    plans = create_plans(paths)
    create_checked_epoch(baseline, paths, plans, loader)
    batches = DataLoader(
        plans,
        batch_size=batch_size,
        collate_fn=lambda batch: torch.stack([baseline(paths[index], plan).movedim(1, -1) for index, plan in batch]),
        num_workers=workers,
        pin_memory=loader.device.type == "cuda",
        persistent_workers=True,
        multiprocessing_context="fork",
    )

    class DeviceBatches:
        def __iter__(self):
            return (
                normalize_clips(clips.to(loader.device, non_blocking=True).movedim(-1, 2), dtype) for clips in batches
            )

    return name, DeviceBatches()


def run_epoch(loader):
    for _ in loader.iterate_epoch(0):
        pass
