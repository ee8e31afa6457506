"""Prediction for a directory of videos that are not in the cache, and for one clip from a cold start."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch

import fastvar
from benchmarks import loaders
from benchmarks.conftest import DTYPE_PARAMETERS
from benchmarks.plain_htsnet import PlainFlow, PlainMCN
from benchmarks.timing import DEVICE, ON_GPU, format_dtype
from benchmarks.videos import select_evenly
from fastvar.data.samplers import sample_clip_indices
from fastvar.devices.selection import disable_malloc_trimming, use_autocast
from fastvar.inference.scoring import read_stream_clips
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.dispatch import set_kernels
from fastvar.optical_flow.resampling import compute_field_spans, count_timesteps_between
from fastvar.recipes.config import load_config
from fastvar.runs.model_file import StoredModel, build_stream, save_model
from fastvar.structures.samples import Sample
from fastvar.training.auto_config import resolve_auto_config
from fastvar.video.factory import open_video

RECIPES = ["light", pytest.param("mcn", marks=pytest.mark.slow)]
PLAIN_FLOW = ("data.focus=false", "model.echoes=false")  # the baseline has neither


@pytest.fixture(scope="module")
def videos(small_videos):
    return select_evenly(small_videos[1], 32 if ON_GPU else 8)


def save_random_model(recipe, directory, videos, overrides=(), load_pretrained=False):
    torch.manual_seed(0)
    if recipe == "mcn":
        overrides = ("model.backbone=bninception", *overrides)
    settings = resolve_auto_config(
        load_config(recipe, overrides, allow_unused=True), [Sample(path) for path in videos], 0
    ).streams
    streams = {
        name: build_stream(stream.model, stream.data, 101, load_pretrained=load_pretrained)
        for name, stream in settings.items()
    }
    save_model(directory / "model.safetensors", StoredModel([str(index) for index in range(101)], streams))
    return directory


def read_resized_frames(path, data, indices):
    from torchcodec.decoders import VideoDecoder
    from torchvision.transforms.v2 import functional

    decoder = VideoDecoder(str(path), seek_mode="approximate", num_ffmpeg_threads=0)
    frames = decoder.get_frames_at(indices(len(decoder))).data.to(DEVICE)
    return functional.resize(frames, [min(data.resize)] if data.keep_aspect else data.resize[::-1])


def crop_and_normalize(clip, stream):
    from torchvision.transforms.v2 import functional

    clip = functional.center_crop(clip.flip(1) if stream.normalization.bgr else clip, stream.data.crop_size[::-1])
    return functional.normalize(clip.float(), stream.normalization.mean, stream.normalization.std)


def load_torchcodec_clip(path, stream):
    return crop_and_normalize(
        read_resized_frames(path, stream.data, partial(sample_clip_indices, config=stream.data)), stream
    )


def load_opencv_flow_clip(path, stream):
    import cv2

    data, solver = stream.data, cv2.optflow.DualTVL1OpticalFlow_create(medianFiltering=1)
    video = open_video(Sample(path))
    spans = compute_field_spans(video, data.flow_rate)
    spans, order = np.unique(spans[sample_clip_indices(len(spans), data)], axis=0, return_inverse=True)
    frames = read_resized_frames(path, data, lambda _: spans.ravel().tolist())
    grey = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames.movedim(1, -1).contiguous().cpu().numpy()]
    flow = torch.stack([torch.from_numpy(solver.calc(*grey[i : i + 2], None)) for i in range(0, len(grey), 2)])
    flow = (
        flow / torch.tensor([count_timesteps_between(video, *span, data.flow_rate) for span in spans]).view(-1, 1, 1, 1)
    )[order]
    levels = (127.5 * (flow.to(DEVICE) / data.flow_bound + 1)).clamp(0, 255).round()
    return crop_and_normalize(levels.movedim(-1, 1).unflatten(0, (-1, data.flow_length)).flatten(1, 2), stream)


def select_consistent_videos(paths):
    """Return the `paths` that torchcodec decodes as fastvar does.

    In some files with packed B-frames, torchcodec gives other frames than a decode from the start does.
    """
    from torchcodec.decoders import VideoDecoder

    def measure_pixel_error(path):
        decoder = VideoDecoder(str(path), seek_mode="approximate")
        indices = list(range(1, len(decoder) - 1, 7))
        baseline_frames = decoder.get_frames_at(indices).data.movedim(1, -1)
        return (baseline_frames.float() - fastvar.read_frames(path, indices)).abs().mean()

    consistent_paths = [path for path in paths if measure_pixel_error(path) < 0.5]
    assert len(consistent_paths) > len(paths) / 2
    return consistent_paths


def create_plain_network(stream):
    if stream.model.name == "probe":
        network = deepcopy(stream.network).to(memory_format=torch.contiguous_format)
        set_kernels(network, "reference")  # which leaves the operators that timm's ConvNeXt calls
        return network
    plain = PlainMCN if stream.model.name == "mcn" else PlainFlow
    return plain(stream.network, stream.model.backbone.partition(".")[0]).to(DEVICE).eval()


def create_plain_loop(paths, stream, dtype, channels_last=False, batch=1):
    network = create_plain_network(stream)
    for weight in network.parameters() if channels_last else ():
        if weight.dim() > 3:
            weight.data = weight.data.movedim(1, -1).contiguous().movedim(-1, 1)

    @torch.inference_mode()
    def score(group):
        clips = torch.stack([load_torchcodec_clip(path, stream).movedim(1, -1) for path in group]).movedim(-1, 2)
        with use_autocast(DEVICE, dtype):
            return network(clips if channels_last else clips.contiguous()).float().softmax(1).cpu()

    return lambda: torch.cat([score(paths[first : first + batch]) for first in range(0, len(paths), batch)])


def predict_copies(model, paths, directory):
    """Return the probabilities [B, K] of new copies of `paths`, whose index and flow are not cached."""
    with tempfile.TemporaryDirectory(dir=directory) as copy_directory:
        copies = [shutil.copy(path, f"{copy_directory}/{index}.avi") for index, path in enumerate(paths)]
        return torch.tensor([list(result.probabilities.values()) for result in model.predict_many(copies)])


def compute_centered_logits(probabilities):
    return probabilities.log() - probabilities.log().mean(1, keepdim=True)


@pytest.mark.parametrize("dtype", DTYPE_PARAMETERS, ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_predict_directory(compare, videos, tmp_path, recipe, dtype):
    if "torchcodec" not in loaders.list_video_baselines(videos[0]):
        pytest.skip("needs torchcodec")
    videos = select_consistent_videos(videos)
    disable_malloc_trimming()  # as the command does; the baselines gain from it too
    model = fastvar.load(save_random_model(recipe, tmp_path, videos), DEVICE, stream="rgb", amp=dtype != torch.float32)
    run_fastvar = partial(predict_copies, model, videos, tmp_path)
    loop = partial(create_plain_loop, videos, model.stored_model.streams["rgb"], model.dtype)
    plain, tuned = loop(), loop(channels_last=True, batch=16)
    logits = compute_centered_logits(run_fastvar())
    for baseline in (plain, tuned):
        assert (
            compute_relative_error(logits, compute_centered_logits(baseline())) < 0.03
        )  # their resizing rounds to bytes
    compare(
        f"predict a directory, {recipe} RGB, {format_dtype(dtype)}",
        fastvar=run_fastvar,
        vanilla=plain,
        tuned={"channels-last, batched": tuned},
        items=(len(videos), "videos"),
        is_warm=True,
        rounds=2,
    )


@pytest.mark.slow
def test_predict_directory_with_flow(compare, videos, tmp_path):
    pytest.importorskip("cv2.optflow")
    if "torchcodec" not in loaders.list_video_baselines(videos[0]):
        pytest.skip("needs torchcodec")
    disable_malloc_trimming()
    model, paths = (
        fastvar.load(save_random_model("light", tmp_path, videos, PLAIN_FLOW), DEVICE),
        select_consistent_videos(videos)[:2],
    )
    rgb, flow = model.stored_model.streams.values()
    appearance, motion = create_plain_network(rgb), create_plain_network(flow)

    @torch.inference_mode()
    def plain():
        logits = [
            appearance(load_torchcodec_clip(p, rgb)[None]) + motion(load_opencv_flow_clip(p, flow)[None]) for p in paths
        ]
        return torch.cat(logits).softmax(1).cpu()

    # An untrained flow stream hardly moves the scores, so its input is compared too.
    difference = load_opencv_flow_clip(paths[0], flow) - read_stream_clips(flow, open_video(Sample(paths[0])))[0]
    assert difference.abs().mean() * flow.normalization.std[0] < 1.5  # levels of a byte
    run_fastvar = partial(predict_copies, model, paths, tmp_path)
    assert compute_relative_error(compute_centered_logits(run_fastvar()), compute_centered_logits(plain())) < 0.03
    compare(
        "predict a directory, light, both streams", fastvar=run_fastvar, vanilla=plain, items=(2, "videos"), rounds=2
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["light", "mcn"])
def test_predict_from_cold_start(compare, videos, tmp_path, recipe):
    command = [
        sys.executable,
        "-m",
        "fastvar.predict",
        save_random_model(recipe, tmp_path, videos),
        videos[0],
        "--json",
    ]

    def predict():
        with tempfile.TemporaryDirectory(dir=tmp_path) as cache:
            return subprocess.run(command, env=os.environ | {"FASTVAR_CACHE": cache}, capture_output=True, check=True)

    assert json.loads(predict().stdout)["label"] == fastvar.load(tmp_path).predict(videos[0]).label
    compare(f"predict one clip from a cold start, {recipe}", fastvar=predict, rounds=3)
