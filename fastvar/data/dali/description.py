"""The record of how a run's scoring clips were decoded and rendered."""

from typing import Any

import torch

from fastvar.config.data import DataConfig
from fastvar.data.dali.driver import find_library_error
from fastvar.data.dali.nvdec import get_nvdec
from fastvar.data.dali.pipeline import PipelineError, get_device_error, import_dali
from fastvar.data.dali.policy import MIN_NVDEC_SIDE, TOLERANCE_LEVELS, allows_nvdec, uses_dali


def describe_scoring_rule(config: DataConfig, device: torch.device) -> dict[str, Any]:
    """Return how scoring renders the RGB clips of `config` on `device`, as JSON-compatible values.

    "pipeline" is "cpu" or "dali". For "dali", "nvdec" is None if the CPU decodes every file. Otherwise it holds the
    minimum frame side in pixels, the maximum decoded bytes of a clip, the driver's limits by format (or why the format
    is not used), and the formats and sizes that DALI has rejected in this process.
    """
    if config.is_flow or not uses_dali(config, device, training=False):
        return {"pipeline": "cpu"}
    try:
        version = import_dali().__version__
    except PipelineError:
        return {"pipeline": "cpu"}
    if get_device_error(device):
        return {"pipeline": "cpu"}
    is_used = allows_nvdec(config) and not find_library_error()
    nvdec = {"min_side": MIN_NVDEC_SIDE, **get_nvdec(device).describe_limits()} if is_used else None
    return {"pipeline": "dali", "dali_version": version, "tolerance_levels": TOLERANCE_LEVELS, "nvdec": nvdec}
