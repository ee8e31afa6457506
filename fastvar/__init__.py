"""Fast video action recognition. Names load on first use, so that importing the package stays cheap."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastvar.utils.errors import UserError

if TYPE_CHECKING:
    from fastvar.api.evaluation import evaluate_model
    from fastvar.api.saving import save_model
    from fastvar.api.training import train_model
    from fastvar.inference.recognizer import load
    from fastvar.models.encoders.wrapped import register_encoder
    from fastvar.models.factory import create_model
    from fastvar.ops.md3d import MD3DCNN
    from fastvar.ops.tvl1.solver import tvl1
    from fastvar.training.public_loader import loader
    from fastvar.video.factory import read_frames

__all__ = [
    "MD3DCNN",
    "UserError",
    "create_model",
    "evaluate_model",
    "load",
    "loader",
    "read_frames",
    "register_encoder",
    "save_model",
    "train_model",
    "tvl1",
]

_MODULES_BY_NAME = {
    "MD3DCNN": "ops.md3d",
    "create_model": "models.factory",
    "evaluate_model": "api.evaluation",
    "load": "inference.recognizer",
    "loader": "training.public_loader",
    "read_frames": "video.factory",
    "register_encoder": "models.encoders.wrapped",
    "save_model": "api.saving",
    "train_model": "api.training",
    "tvl1": "ops.tvl1.solver",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'fastvar' has no attribute {name!r}")
    return getattr(import_module(f"fastvar.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
