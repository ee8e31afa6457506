"""The DALI graph: decode or upload, resize, convert colors, rotate, order the frames, crop, flip and normalize."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastvar.data.dali.inputs import ClipInputs
from fastvar.structures.normalization import Normalization

MAX_BATCH_SIZE = 32  # clips in one run
DECODER_THREADS = 8  # of a pipeline with NVDEC; each feeds one session
UPLOAD_THREADS = 2  # of a pipeline without it
RESIZE_MINIBATCH = 64  # frames in one launch of the resize kernels, which keep float32 intermediates


_DECODER_SOURCES = ("encoded", "frame_indices", "is_encoded")
# The element type and the rank of a sample, for sources whose samples differ in shape and for those whose do not.
_RAGGED_SOURCES = {
    "encoded": (np.uint8, 1),
    "frame_indices": (np.int32, 1),
    "plane_0": (np.uint8, 4),
    "plane_1": (np.uint8, 4),
    "plane_2": (np.uint8, 4),
}
_DENSE_SOURCES = {
    "is_encoded": (np.bool_, 0),
    "region": (np.float32, 2),
    "chroma_region": (np.float32, 2),
    "size": (np.float32, 1),
    "color": (np.float32, 2),
    "is_transposed": (np.bool_, 0),
    "order": (np.int32, 1),
    "crop_positions": (np.float32, 2),
    "mirror_flags": (np.int32, 1),
}


@dataclass(frozen=True)
class PipelineSettings:
    """What is constant in a pipeline. Loaders with equal settings share pipelines.

    Attributes:
        crop_size: Width and height of the output, in pixels.
        output_dtype: float16 or float32.
        has_decoder: Whether samples may be encoded. That operator cannot be built without NVDEC's library.
    """

    device: torch.device
    crop_size: tuple[int, int]
    view_count: int
    normalization: Normalization
    output_dtype: torch.dtype
    has_decoder: bool = False


def collate_inputs(samples: Sequence[ClipInputs], settings: PipelineSettings) -> dict[str, Any]:
    """Return the keyword arguments of `Pipeline.run`. The arrays of ragged sources are not copied."""
    columns = dict(zip(ClipInputs._fields, zip(*samples, strict=True), strict=True))
    return {
        name: np.array(columns[name], _DENSE_SOURCES[name][0]) if name in _DENSE_SOURCES else list(columns[name])
        for name in _list_sources(settings)
    }


def define_pipeline(dali: Any, settings: PipelineSettings) -> Any:
    """Return an unbuilt pipeline whose output samples are [views · N, H, W, 3]. `dali` is the `nvidia.dali` module."""
    fn, types, is_gpu = dali.fn, dali.types, settings.device.type == "cuda"
    decoder_options = {"device": "mixed", "affine": False} if is_gpu else {"device": "cpu"}
    normalization = {
        "mean": np.broadcast_to(settings.normalization.mean, 3).astype(float).tolist(),
        "std": np.broadcast_to(settings.normalization.std, 3).astype(float).tolist(),
        "dtype": types.FLOAT16 if settings.output_dtype == torch.float16 else types.FLOAT,
    }

    @dali.pipeline.do_not_convert
    def create_sources() -> dict[str, Any]:
        sources = {}
        for name in _list_sources(settings):
            dtype, rank = (_RAGGED_SOURCES | _DENSE_SOURCES)[name]
            sources[name] = fn.external_source(
                name=name,
                dtype=types.to_dali_type(np.dtype(dtype)),
                ndim=rank,
                layout="FHWC" if rank == 4 else None,
                no_copy=name in _RAGGED_SOURCES,
            )
        return sources

    @dali.pipeline.do_not_convert
    def resize_region(frames: Any, region: Any, size: Any) -> Any:
        return fn.resize(
            frames, size=size, roi_start=region[0], roi_end=region[1], antialias=True, minibatch_size=RESIZE_MINIBATCH
        )

    @dali.pipeline.do_not_convert
    def resize_planes(sources: dict[str, Any]) -> Any:
        resized = []
        for index, region in enumerate(("region", "chroma_region", "chroma_region")):
            plane = sources[f"plane_{index}"]
            resized.append(resize_region(plane.gpu() if is_gpu else plane, sources[region], sources["size"]))
        return fn.cat(*resized, axis=3)

    @dali.pipeline.do_not_convert
    def decode_frames(sources: dict[str, Any]) -> Any:
        frames = fn.decoders.video(
            sources["encoded"], frames=sources["frame_indices"], pad_mode="none", **decoder_options
        )
        return resize_region(frames, sources["region"], sources["size"])

    @dali.pipeline.do_not_convert
    def crop_views(frames: Any, sources: dict[str, Any]) -> Any:
        if settings.view_count == 1:  # as one tall image, the frames take the operator's fastest kernel
            width, height = settings.crop_size
            image = fn.reshape(frames, shape=[-1, width, 3], layout="HWC")
            image = fn.crop_mirror_normalize(
                image, mirror=sources["mirror_flags"][0], output_layout="HWC", **normalization
            )
            return fn.reshape(image, shape=[-1, height, width, 3], layout="FHWC")
        views = [
            fn.crop_mirror_normalize(
                frames,
                crop=[float(side) for side in settings.crop_size[::-1]],
                crop_pos_y=sources["crop_positions"][view, 0],
                crop_pos_x=sources["crop_positions"][view, 1],
                mirror=sources["mirror_flags"][view],
                output_layout="FHWC",
                **normalization,
            )
            for view in range(settings.view_count)
        ]
        return fn.cat(*views, axis=0)

    @dali.pipeline_def(enable_conditionals=True)
    def render_clips() -> Any:
        sources = create_sources()
        if not settings.has_decoder:
            frames = resize_planes(sources)
        elif sources["is_encoded"]:
            frames = decode_frames(sources)
        else:
            frames = resize_planes(sources)
        frames = fn.coord_transform(frames, MT=sources["color"], dtype=types.UINT8)
        if sources["is_transposed"]:
            frames = fn.transpose(frames, perm=[0, 2, 1, 3], output_layout="FHWC")
        return crop_views(fn.sequence_rearrange(frames, new_order=sources["order"]), sources)

    return render_clips(
        batch_size=MAX_BATCH_SIZE,
        num_threads=(DECODER_THREADS if settings.has_decoder else UPLOAD_THREADS) if is_gpu else 1,
        device_id=settings.device.index if is_gpu else None,
        prefetch_queue_depth=1,
    )


def _list_sources(settings: PipelineSettings) -> list[str]:
    """DALI removes the sources that the graph does not use, and they cannot be fed."""
    unused = _DECODER_SOURCES * (not settings.has_decoder) + ("crop_positions",) * (settings.view_count == 1)
    return [name for name in ClipInputs._fields if name not in unused]
