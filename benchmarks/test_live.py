"""The cost of a 720p stream in cores, and a timeline beside sliding-window loops around transformers."""

import shutil
import tempfile
from collections import deque
from functools import partial
from importlib.util import find_spec
from itertools import islice

import av
import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as F

import fastvar
from benchmarks import script_baseline
from benchmarks.test_predict import save_random_model
from benchmarks.timing import DEVICE, DTYPE
from benchmarks.videos import CAMERA_OPTIONS, write_camera_video
from fastvar.devices.selection import disable_malloc_trimming
from fastvar.inference.window_scoring import score_video_windows
from fastvar.live.address import parse_addresses
from fastvar.live.monitor import LiveMonitor
from fastvar.models.encoders.base import Tokens
from fastvar.models.encoders.pooling import pool_tokens

SIZE, FRAME_RATE, DURATION_SECONDS = (1280, 720), 25, 16
WINDOW_SECONDS, STEP_SECONDS = 4, 2
MIN_COSINE = 0.95  # of the logits; the two resize frames with different filters


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path, options = tmp_path_factory.mktemp("live") / "camera.mkv", CAMERA_OPTIONS | {"b": "4M"}
    write_camera_video(path, SIZE, FRAME_RATE * DURATION_SECONDS, 0, options=options, frame_rate=FRAME_RATE)
    return path


def load_recipe(recipe, directory, video):
    """Return the model of `recipe` with pretrained encoders and random heads."""
    disable_malloc_trimming()  # as the command does; the baselines gain from it too
    return fastvar.load(save_random_model(recipe, directory, [video], load_pretrained=True), DEVICE)


@pytest.mark.parametrize(
    ("recipe", "uses_flow"),
    [("probe", False), *(pytest.param("default", uses_flow, marks=pytest.mark.slow) for uses_flow in (False, True))],
)
def test_stream_cost(compare, one_thread, video, tmp_path, recipe, uses_flow):
    """The rate, in seconds of video per CPU second, is the number of streams that a core serves."""
    model = load_recipe(recipe, tmp_path, video)
    for stream in model.stored_model.streams.values():
        stream.weight = float(uses_flow or not stream.data.is_flow)
    scorer = model.create_window_scorer(WINDOW_SECONDS, STEP_SECONDS, threshold=0)
    model.predict(fastvar.read_frames(video, range(2)))  # packs the weights

    def read_stream():
        events = list(LiveMonitor(scorer, parse_addresses([str(video)])).iter_events())
        assert events[-1].time == pytest.approx(DURATION_SECONDS)

    # An endless stream has a window for every step, whereas the video has none for its first window's other steps.
    stepped_seconds = DURATION_SECONDS - WINDOW_SECONDS + STEP_SECONDS
    name = f"a live 720p stream, {recipe}{' with flow' * uses_flow}, a {WINDOW_SECONDS} s window every {STEP_SECONDS} s"
    compare(name, fastvar=read_stream, per_core=True, is_warm=True, rounds=2, items=(stepped_seconds, "video seconds"))


def list_window_indices(frame_count):
    starts = range(0, (DURATION_SECONDS - WINDOW_SECONDS) * FRAME_RATE + 1, STEP_SECONDS * FRAME_RATE)
    indices = script_baseline.select_frame_indices(WINDOW_SECONDS * FRAME_RATE, frame_count)
    return [[start + index for index in indices] for start in starts]


def iterate_pyav_windows(path, frame_count):
    """Decode once, and convert only the sampled frames."""
    with av.open(str(path)) as container:
        frames, recent_frames = enumerate(container.decode(video=0)), deque(maxlen=WINDOW_SECONDS * FRAME_RATE)
        for indices in list_window_indices(frame_count):
            recent_frames.extend(islice(frames, indices[-1] - (recent_frames[-1][0] if recent_frames else -1)))
            images = [frame.to_ndarray(format="rgb24") for index, frame in recent_frames if index in indices]
            yield torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def iterate_torchcodec_windows(path, frame_count):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path)
    return (decoder.get_frames_at(indices).data for indices in list_window_indices(frame_count))


def create_transformers_loop(stream):
    """Return a function from a window iterator to logits [W, K], with the input size and the layers of `stream`."""
    tower = transformers.AutoModel.from_pretrained(stream.model.backbone, dtype=DTYPE).vision_model.to(DEVICE).eval()
    layers = stream.network.backbone.layers
    del tower.encoder.layers[layers[-1] :]
    (width, height), patch_size = stream.data.crop_size, tower.config.patch_size
    resized_width, resized_height = stream.data.compute_resized_size(SIZE[0] / SIZE[1])

    def compute_logits(clips):
        states = tower(clips.flatten(0, 1), interpolate_pos_encoding=True, output_hidden_states=True).hidden_states
        grid, states = (height // patch_size, width // patch_size), [states[layer] for layer in layers]
        states = [hidden.unflatten(0, clips.shape[:2]) for hidden in states]
        tokens = [Tokens(hidden[:, :, 1:].unflatten(2, grid), hidden[:, :, 0]) for hidden in states]
        return stream.network.head(pool_tokens(tokens))

    def resize_frames(frames):
        frames = F.interpolate(frames, (resized_height, resized_width), mode="bilinear", antialias=True)
        return frames.narrow(2, (resized_height - height) // 2, height).narrow(3, (resized_width - width) // 2, width)

    def run_loop(iterate_windows, path):
        clips = map(resize_frames, iterate_windows(path, stream.data.segments))
        batches = iter(lambda: list(islice(clips, script_baseline.BATCH_SIZE)), [])
        return script_baseline.extract_features(compute_logits, map(torch.stack, batches), DTYPE)

    return run_loop


def test_timeline_of_a_new_file(compare, one_thread, video, tmp_path):
    model = load_recipe("probe", tmp_path, video)
    (stream,) = model.stored_model.streams.values()
    torch.nn.init.normal_(stream.network.head.weight, std=0.01)
    scorer, run_loop = model.create_window_scorer(WINDOW_SECONDS, STEP_SECONDS), create_transformers_loop(stream)

    def run_fastvar():
        with tempfile.TemporaryDirectory(dir=tmp_path) as directory:
            results = score_video_windows(scorer, shutil.copy(video, directory), None, FRAME_RATE)
            return torch.tensor([scores.probabilities for scores in results]).log()

    tuned = {"one PyAV pass, batched": partial(run_loop, iterate_pyav_windows, video)}
    vanilla = partial(run_loop, iterate_torchcodec_windows, video) if find_spec("torchcodec") else None
    actual = run_fastvar()
    for run_baseline in filter(None, [vanilla, *tuned.values()]):
        cosines = torch.cosine_similarity(
            *(logits - logits.mean(1, keepdim=True) for logits in (actual, run_baseline()))
        )
        assert cosines.min() > MIN_COSINE, cosines
    compare(
        f"the timeline of a new 720p file, probe, a {WINDOW_SECONDS} s window every {STEP_SECONDS} s",
        fastvar=run_fastvar,
        vanilla=vanilla,
        tuned=tuned,
        per_core=DEVICE.type == "cpu",
        is_warm=True,
        rounds=2,
        items=(DURATION_SECONDS, "video seconds"),
    )
