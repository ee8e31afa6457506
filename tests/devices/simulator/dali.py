"""Runs the GPU's DALI pipelines with DALI's CPU operators, and FFmpeg in place of NVDEC."""

import io
from dataclasses import replace
from types import SimpleNamespace

import av
import numpy as np
import torch

from tests.devices.simulator import device
from tests.devices.simulator.device import Stream, settings


class _Pipeline:
    """Building and destroying one synchronize the device."""

    def __init__(self, define_pipeline, dali, graph_settings):
        self._pipeline = define_pipeline(dali, replace(graph_settings, device=torch.device("cpu"), has_decoder=False))

    def build(self):
        device.synchronize_device()
        self._pipeline.build()

    def __del__(self):
        if device.captures:
            device.report_violation("a DALI pipeline is destroyed during a graph capture")

    def run(self, stream, encoded=(), frame_indices=(), is_encoded=(), **inputs):
        device.counts["dali_run"] += 1
        for row in np.flatnonzero(is_encoded):
            frames = _decode_frames(encoded[row], frame_indices[row])
            for channel in range(3):
                inputs[f"plane_{channel}"][row] = frames[..., channel : channel + 1].copy()
            inputs["chroma_region"][row] = inputs["region"][row]
        (clips,) = self._pipeline.run(**inputs)

        def copy_to_external(destination, copy_stream, non_blocking):
            Stream.by_handle[copy_stream.value or 0].enqueue_access((), [device.find_allocation(destination.value)])
            clips.copy_to_external(destination)

        return (SimpleNamespace(shape=clips.shape, copy_to_external=copy_to_external),)


def _decode_frames(encoded, frame_indices):
    """Return uint8 [F, H, W, 3], converted as full-range BT.601, which is what remuxed files are tagged as."""
    device.counts["nvdec_clip"] += 1
    with av.open(io.BytesIO(encoded.tobytes())) as container:
        frames = list(container.decode(video=0))
    if min(frames[0].width, frames[0].height) < settings.nvdec_min_side:
        raise RuntimeError("CUDA driver API error CUDA_ERROR_NOT_SUPPORTED (801)")
    colors = {"src_colorspace": "itu601", "src_color_range": "JPEG", "dst_color_range": "JPEG"}
    return np.stack([frames[index].reformat(format="rgb24", **colors).to_ndarray() for index in frame_indices])


class _DriverLibrary:
    """libcuda and libnvcuvid. Every function succeeds."""

    def __getattr__(self, name):
        return lambda *_: 0

    def cuvidGetDecoderCaps(self, reference):
        capabilities = reference._obj
        capabilities.is_supported = capabilities.output_formats = 1
        capabilities.min_width = capabilities.min_height = settings.nvdec_reported_min_side
        capabilities.max_width, capabilities.max_height, capabilities.max_macroblocks = 4096, 4096, 65536
        return 0


def install_patches():
    from fastvar.data.dali import driver, pipeline

    define_pipeline = pipeline.define_pipeline
    pipeline.define_pipeline = lambda dali, graph_settings: (
        _Pipeline(define_pipeline, dali, graph_settings)
        if graph_settings.device.type == "cuda"
        else define_pipeline(dali, graph_settings)
    )
    driver._load_libraries = lambda: (_DriverLibrary(), _DriverLibrary())
