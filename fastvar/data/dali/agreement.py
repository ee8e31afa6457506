"""Checks on generated clips that DALI's pipeline and its decoder agree with the CPU on this device."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
from av.codec.codec import UnknownCodecError

from fastvar.config.data import DataConfig
from fastvar.data.cpu_reader import render_clip
from fastvar.data.dali.bitstream import UnsupportedStreamError
from fastvar.data.dali.driver import DriverError, query_limits
from fastvar.data.dali.graph import PipelineSettings
from fastvar.data.dali.inputs import ClipInputs, create_decoded_inputs, create_encoded_inputs
from fastvar.data.dali.pipeline import PipelineError, count_padding_frames, run_pipeline, use_output_stream
from fastvar.data.dali.policy import TOLERANCE_LEVELS
from fastvar.data.dali.remux import remux_clip
from fastvar.data.reader import PlannedClip
from fastvar.data.samplers import ClipPlan, RgbClipSampler, deduplicate_indices
from fastvar.structures.crop_box import CropBox
from fastvar.structures.normalization import Normalization
from fastvar.utils.errors import UserError
from fastvar.video.encoder import encode_video
from fastvar.video.file_source import VideoFileSource
from fastvar.video.index_cache import get_file_cache_key
from fastvar.video.indexer import index_video
from fastvar.video.source import ArraySource, VideoSource


class StreamFormat(NamedTuple):
    """A codec variant that is verified separately.

    Attributes:
        is_aligned: Whether both coded sides are multiples of 16. Otherwise DALI 2.4 may reuse the NVDEC session of a
            stream of the next larger aligned size, depending on the size that the driver's parser reports.
    """

    codec: str
    bit_depth: int = 8
    is_aligned: bool = True

    @property
    def name(self) -> str:
        """The identifier in notices and in the summary, such as "hevc_10bit"."""
        return self.codec + f"_{self.bit_depth}bit" * (self.bit_depth != 8) + "_unaligned" * (not self.is_aligned)


FORMATS = (
    StreamFormat("h264"),
    *(StreamFormat("hevc", bit_depth, is_aligned) for bit_depth in (8, 10) for is_aligned in (True, False)),
    StreamFormat("mpeg4"),
    StreamFormat("vp9"),
)

# By codec: the encoder, its options and the frame height. A height of 184 is coded as 192, unless unaligned.
_BT709 = {"crf": "18", "colorspace": "bt709"}
_ENCODINGS = {
    "h264": ("libx264", _BT709 | {"preset": "superfast", "x264-params": "b-adapt=0:scenecut=0"}, 184),
    "hevc": ("libx265", _BT709 | {"preset": "ultrafast"}, 184),
    "mpeg4": ("mpeg4", {"qmax": "3"}, 192),
    "vp9": ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "20", "b": "0"}, 192),
}
_FRAME_COUNT, _WIDTH, _KEY_INTERVAL = 28, 192, 8
# A key frame alone, a skipped group of frames, a repeated frame, frames just before a key frame, and the last one.
_PLAN = ClipPlan([0, 17, 18, 18, 21, 22, 23, 27], [CropBox(0.9, 0.1, 0.2, 1.0)], (_WIDTH, _WIDTH))
_CONFIG = DataConfig(segments=len(_PLAN.indices), crop=64)
_IDENTITY_NORMALIZATION = Normalization((0.0,), (1.0,))


def find_decoder_errors(device: torch.device) -> dict[str, str | None]:
    """Return, by name of each format that DALI decodes on this type of device, why it is not used, or None."""
    formats = FORMATS if device.type == "cuda" else [StreamFormat("vp9")]
    return {stream_format.name: find_decoder_error(stream_format, device) for stream_format in formats}


def find_decoder_error(stream_format: StreamFormat, device: torch.device) -> str | None:
    """Return why DALI must not decode this format on `device`, or None if it matches the CPU."""
    # The aligned clip comes first, and leaves the session that an unaligned one must not be given.
    variants = dict.fromkeys([stream_format._replace(is_aligned=True), stream_format])
    try:
        if device.type == "cuda":
            query_limits(device.index, stream_format.codec, stream_format.bit_depth)
        with tempfile.TemporaryDirectory() as directory:
            videos = [generate_video(Path(directory), variant) for variant in variants]
            return next(filter(None, (_check_decoding(video, device) for video in videos)), None)
    except (
        DriverError,
        PipelineError,
        UnsupportedStreamError,
        UserError,
        OSError,
        av.FFmpegError,
        UnknownCodecError,
    ) as error:
        return str(error)


def generate_video(directory: Path, stream_format: StreamFormat) -> VideoFileSource:
    """Write a short video of `stream_format` into `directory`, and index it without the cache."""
    encoder, options, height = _ENCODINGS[stream_format.codec]
    options = options | {"g": str(_KEY_INTERVAL)}
    if stream_format.codec == "hevc":
        options["x265-params"] = f"log-level=none:pools=none:min-cu-size={16 if stream_format.is_aligned else 8}"
    path = directory / f"{stream_format.name}.mp4"
    pixel_format = "yuv420p" if stream_format.bit_depth == 8 else "yuv420p10le"
    encode_video(path, _generate_frames(_FRAME_COUNT, height), encoder, 25, options, pixel_format)
    return VideoFileSource(path, get_file_cache_key(path), index_video(path))


def find_pipeline_error(settings: PipelineSettings) -> str | None:
    """Return why the pipeline with `settings` must not be used, or None if it resizes generated frames correctly."""
    width, height = settings.crop_size
    config = replace(_CONFIG, crop=(width, height), resize=(width + 8, height + 4), segments=3, test_views=10)
    video = ArraySource(_generate_frames(2, 184))
    plan = RgbClipSampler(config).sample_clip(video)
    plan = replace(plan, views=plan.views[-settings.view_count :])  # the last one is flipped
    frames = video.decode_frames(deduplicate_indices(plan)[0])
    inputs = create_decoded_inputs(frames, plan, settings.crop_size, settings.normalization.bgr)
    try:
        return _compare_with_cpu(video, plan, settings, inputs)
    except PipelineError as error:
        return str(error)


def _generate_frames(count: int, height: int) -> np.ndarray:
    """Return uint8 [count, height, _WIDTH, 3]: a colored wave whose consecutive frames differ by about 10 levels."""
    time, y, x, channel = (axis.astype(np.float32) for axis in np.ogrid[:count, :height, :_WIDTH, :3])
    return (128 + 80 * np.sin(x / 20 + y / 30 + (time / 4.7 + channel))).astype(np.uint8)


def _check_decoding(video: VideoFileSource, device: torch.device) -> str | None:
    clip = remux_clip(video, np.array(deduplicate_indices(_PLAN)[0]), count_padding_frames(device))
    inputs = create_encoded_inputs(clip, video.frame_index.codec_parameters, _PLAN, _CONFIG.crop_size, False, device)
    return _compare_with_cpu(
        video, _PLAN, PipelineSettings(device, _CONFIG.crop_size, 1, _IDENTITY_NORMALIZATION, torch.float32), inputs
    )


def _compare_with_cpu(video: VideoSource, plan: ClipPlan, settings: PipelineSettings, inputs: ClipInputs) -> str | None:
    """Return a description of the difference if any frame's mean absolute difference exceeds TOLERANCE_LEVELS."""
    shape = len(plan.views), len(plan.indices), *settings.crop_size[::-1], 3
    expected = torch.empty(shape, dtype=torch.float32, device="cpu")
    render_clip(PlannedClip(video, plan), settings.normalization, expected)
    with use_output_stream(settings.device):
        actual = torch.empty(1, *shape, dtype=torch.float32, device=settings.device)
        run_pipeline(settings, [inputs], actual)
        levels = (actual.cpu().numpy()[0] - expected.numpy()) * np.array(settings.normalization.std, np.float32)
    difference = np.abs(levels).mean((2, 3, 4)).max()
    return None if difference <= TOLERANCE_LEVELS else f"its frames differ from the CPU's by {difference:.1f} levels"
