"""The rules that select DALI for a stream, and NVDEC for a scoring clip."""

from importlib.util import find_spec

import torch

from fastvar.config.data import DataConfig
from fastvar.utils.console import print_notice_once
from fastvar.utils.errors import UserError

MIN_NVDEC_SIDE = 360  # pixels; smaller frames are decoded faster by the CPU
TOLERANCE_LEVELS = 3.0  # mean absolute difference from the CPU's clip within any frame, in levels of 255

INSTALL_ADVICE = "Install nvidia-dali-cuda120, or set data.backend=cpu"


def uses_dali(config: DataConfig, device: torch.device, training: bool) -> bool:
    """Return whether the DALI pipeline renders the RGB clips of `config` on `device`.

    Raises:
        UserError: `config.backend` is "dali", and DALI is not installed.
    """
    if config.backend == "cpu":
        return False
    if device.type != "cuda" and not (training and config.backend == "dali"):
        return False
    if _is_dali_installed():
        return True
    report_unusable(config, training, "it is not installed")
    return False


def report_unusable(config: DataConfig, training: bool, reason: str) -> None:
    """Print one notice that DALI cannot be used, or raise UserError if training with `data.backend=dali`."""
    if training and config.backend == "dali":
        raise UserError(f"data.backend=dali, but DALI cannot be used: {reason}. {INSTALL_ADVICE}")
    print_notice_once(f"The CPU makes the clips, because DALI cannot be used: {reason}. {INSTALL_ADVICE}")


def allows_nvdec(config: DataConfig) -> bool:
    """Return whether scoring with `config` may decode on NVDEC."""
    return config.backend == "dali" or config.nvdec_share != 0


def _is_dali_installed() -> bool:
    try:
        return find_spec("nvidia.dali") is not None
    except ImportError:
        return False
