"""Video files to pooled features, beside transformers at its best precision with batches and a `DataLoader`."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
import transformers

from benchmarks import script_baseline
from benchmarks.timing import DEVICE, DTYPE, ON_GPU
from benchmarks.videos import select_midpoints
from fastvar.config.data import DataConfig
from fastvar.inference.scoring import iterate_features
from fastvar.models.encoders.base import Tokens
from fastvar.models.encoders.pooling import pool_tokens
from fastvar.models.registry import get_model_spec
from fastvar.runs.model_file import build_stream
from fastvar.structures.samples import Sample

# The hub name, the layer that is read, and the frame count and side of a clip.
ENCODERS = {
    "X-CLIP": ("microsoft/xclip-base-patch32", 12, 8, 224),
    "V-JEPA 2": ("facebook/vjepa2-vitl-fpc64-256", 20, *((16, 256) if ON_GPU else (8, 128))),
}
MIN_COSINE = 0.9  # after subtracting the mean over the clips; the two resize frames with different filters


def create_transformers_function(name, layer, size):
    """Return a function from clips to the same features as fastvar's. It too runs no layer past `layer`."""
    model = transformers.AutoModel.from_pretrained(name, dtype=DTYPE).eval()
    if model.config.model_type == "xclip":
        tower = model.vision_model.to(DEVICE)
        side = size // tower.config.patch_size
        del tower.encoder.layers[layer:]

        def embed_frames(clips):
            hidden = tower(clips.flatten(0, 1)).last_hidden_state.unflatten(0, clips.shape[:2])
            return pool_tokens([Tokens(hidden[:, :, 1:].unflatten(2, (side, side)), hidden[:, :, 0])])

        return embed_frames
    encoder, side = model.encoder.to(DEVICE), size // model.config.patch_size
    del encoder.layer[layer:]
    encoder.layernorm = torch.nn.Identity()
    for block in encoder.layer:
        block.attention.grid_size = side
    return lambda clips: pool_tokens([Tokens(encoder(clips).last_hidden_state.unflatten(1, (-1, side, side)))])


def decode_with_torchcodec(path, frame_count):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path)
    return decoder.get_frames_at(script_baseline.select_frame_indices(len(decoder), frame_count)).data


@pytest.mark.parametrize(
    "video_count", [256 if ON_GPU else 4, pytest.param(1024 if ON_GPU else 32, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("title", ENCODERS)
def test_files_to_features(compare, small_videos, request, monkeypatch, title, video_count):
    name, layer, frame_count, size = ENCODERS[title]
    description, paths = small_videos
    paths = select_midpoints(paths, video_count)
    data = DataConfig(segments=frame_count, resize=(size, size), crop=size, keep_aspect=True, scales=(1.0,))
    stream = build_stream(get_model_spec("probe").create_options(backbone=name, layers=(layer,)), data, 2)
    stream.network.to(DEVICE)
    monkeypatch.setattr(stream.network, "describe_features", lambda: None)  # disables the feature cache

    def run_fastvar():
        batches = iterate_features([stream], [Sample(path) for path in paths])
        return torch.cat([batch.features[0] for batch in batches]).cpu()

    embed_clips = create_transformers_function(name, layer, size)
    functions = {"transformers": embed_clips}
    if ON_GPU or request.config.getoption("--compile"):
        functions["compiled"] = torch.compile(embed_clips)
    decoders = {"PyAV": script_baseline.decode_with_pyav}
    if find_spec("torchcodec"):
        decoders["torchcodec"] = decode_with_torchcodec
    baselines = {}
    for decoder_name, decode in decoders.items():
        dataset = script_baseline.ClipDataset(paths, frame_count, size, decode)
        loader = script_baseline.create_loader(dataset, persistent_workers=True)
        for function_name, function in functions.items():
            baselines[f"{function_name}, {decoder_name}"] = partial(
                script_baseline.extract_features, function, loader, DTYPE
            )
    actual = run_fastvar()
    for run_baseline in baselines.values():
        expected = run_baseline()
        cosines = torch.cosine_similarity(actual - expected.mean(0), expected - expected.mean(0))
        assert cosines.mean() > MIN_COSINE, cosines
    case_name = f"{title}, {layer} layers, {frame_count}×{size}², {video_count} {description} videos"
    compare(case_name, fastvar=run_fastvar, tuned=baselines, is_warm=True, rounds=3, items=(video_count, "videos"))
