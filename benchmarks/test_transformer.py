"""One frozen transformer block, from tokens to tokens, beside transformers' layer at the encoders' shapes."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from benchmarks.timing import DEVICE, DTYPE, ON_GPU, format_dtype, wrap_in_cuda_graph
from fastvar.ops.core.comparison import compute_relative_error
from fastvar.ops.transformer.layers import TransformerBlock

transformers = pytest.importorskip("transformers")

CLIP_COUNT = 32 if ON_GPU else 1


def copy_parameters(block, norms, qkv, projections):
    """`norms` and `projections` are transformers' layers in the order of use, and `qkv` its three linear layers."""
    attention, feed_forward = block.attention, block.feed_forward
    targets = attention.norm, feed_forward.norm, attention.projection, feed_forward.expansion, feed_forward.projection
    for target, source in zip(targets, (*norms, *projections), strict=True):
        target.load_state_dict(source.state_dict())
    attention.qkv.load_state_dict({name: torch.cat([getattr(x, name) for x in qkv]) for name in ("weight", "bias")})


def create_clip_case():
    """X-CLIP B/32 on 8 frames, without the attention between message tokens."""
    config = transformers.CLIPVisionConfig(attn_implementation="sdpa")
    layer = transformers.models.clip.modeling_clip.CLIPEncoderLayer(config)
    block, attention = TransformerBlock(768, 12, 3072, "quick_gelu"), layer.self_attn
    qkv = attention.q_proj, attention.k_proj, attention.v_proj
    projections = attention.out_proj, layer.mlp.fc1, layer.mlp.fc2
    copy_parameters(block, (layer.layer_norm1, layer.layer_norm2), qkv, projections)
    return block, None, layer, lambda layer, x: layer(x, None), torch.randn(8 * CLIP_COUNT, 51, 768)


def create_vjepa2_case(frame_count, side):
    config = transformers.VJEPA2Config(crop_size=side, attn_implementation="sdpa")
    layer = transformers.models.vjepa2.modeling_vjepa2.VJEPA2Layer(config)
    block, attention = TransformerBlock(1024, 16, 4096, "gelu", config.layer_norm_eps), layer.attention
    qkv, projections = (attention.query, attention.key, attention.value), (attention.proj, layer.mlp.fc1, layer.mlp.fc2)
    copy_parameters(block, (layer.norm1, layer.norm2), qkv, projections)
    positions = torch.cartesian_prod(*map(torch.arange, (frame_count // 2, side // 16, side // 16)))
    angles = (positions[..., None] * 1e4 ** (-torch.arange(10) / 10)).repeat(1, 1, 2).flatten(1)
    angles = F.pad(angles, (0, 4)).to(DEVICE)
    tokens = torch.randn(CLIP_COUNT, len(angles), 1024)
    return block, (angles.cos(), angles.sin()), layer, lambda layer, x: layer(x)[0], tokens


CASES = [
    pytest.param("X-CLIP", create_clip_case, id="xclip"),
    pytest.param("V-JEPA 2", partial(create_vjepa2_case, 8, 128), id="vjepa2-256"),
    pytest.param("V-JEPA 2", partial(create_vjepa2_case, 16, 160), id="vjepa2-800", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("name", "create_case"), CASES)
@torch.no_grad()
def test_transformer_block(compare, request, name, create_case):
    torch.manual_seed(0)
    block, rotary, layer, run_layer, tokens = create_case()
    block, layer, tokens = block.to(DEVICE).requires_grad_(False), layer.to(DEVICE).eval(), tokens.to(DEVICE)
    for parameter in block.parameters():
        if parameter.dim() == 2:
            parameter.data = parameter.data.half()  # as the encoders store their matrices

    def run_block():
        with torch.autocast(tokens.device.type, torch.float16, enabled=ON_GPU, cache_enabled=False):
            return block(tokens, rotary)

    assert compute_relative_error(run_block() - tokens, run_layer(layer, tokens) - tokens) < (0.01 if ON_GPU else 0.05)
    fastest_layer, inputs = copy.deepcopy(layer).to(DTYPE), tokens.to(DTYPE)
    tuned = {format_dtype(DTYPE): partial(run_layer, fastest_layer, inputs)} if torch.float32 != DTYPE else {}
    if request.config.getoption("--compile"):
        tuned["compiled"] = partial(run_layer, torch.compile(fastest_layer), inputs)
    compare(
        f"{name} block {'×'.join(map(str, tokens.shape))}",
        fastvar=wrap_in_cuda_graph(run_block),
        vanilla=partial(run_layer, layer, tokens),
        tuned={name: wrap_in_cuda_graph(function) for name, function in tuned.items()},
        per_core=not ON_GPU and torch.get_num_threads() == 1,
    )
