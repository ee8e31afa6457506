"""Video encoders with small random weights, saved as transformers saves them."""

import json

import torch

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]
_SHARED = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
_VIT = _SHARED | {"image_size": 32, "intermediate_size": 128, "num_frames": 4}
_CONFIGS = {
    "xclip_vision_model": _VIT | {"patch_size": 8},
    "vjepa2": _SHARED
    | {"crop_size": 32, "patch_size": 8, "frames_per_clip": 4, "mlp_ratio": 2}
    | {"pred_hidden_size": 12, "pred_num_attention_heads": 1, "pred_num_hidden_layers": 1},
    "videomae": _VIT | {"patch_size": 8, "tubelet_size": 2},
    "vivit": _VIT | {"tubelet_size": [2, 8, 8]},
    "timesformer": _VIT | {"patch_size": 8},
}


def write_encoder(directory, model_type, seed=0, **settings):
    """Save a random model of `model_type` to `directory`, and return it. Its weights are exact in float16."""
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(model_type, **_CONFIGS[model_type] | settings)
    is_xclip = model_type == "xclip_vision_model"
    model = transformers.XCLIPVisionModel(config) if is_xclip else transformers.AutoModel.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            values = 0.1 * torch.randn(parameter.shape, generator=generator)
            parameter.copy_((values + (parameter.dim() == 1 and name.endswith("weight"))).half())
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return model.eval()
