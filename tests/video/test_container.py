"""The formats that can be opened and written."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import Image

import fastvar
from fastvar.datasets.layouts.directory_tree import VIDEO_SUFFIXES
from fastvar.optical_flow.visualization import open_preview_writer
from fastvar.reporting.annotated_video import write_annotated_video
from fastvar.structures.timeline import Segment
from fastvar.utils.errors import VideoError
from tests.videos import FAST_ENCODER_OPTIONS, decode_all_frames, make_moving_frames, write_video

# By muxer: the encoder, and the suffixes of that format.
FORMATS = {
    "asf": ("wmv2", "asf wmv"),
    "avi": ("mpeg4", "avi divx"),
    "dv": ("dvvideo", "dv"),
    "flv": ("flv", "flv"),
    "gif": ("gif", "gif"),
    "h264": ("libx264", "264 h264"),
    "hevc": ("libx265", "265 h265 hevc"),
    "ivf": ("libvpx", "ivf"),
    "matroska": ("libvpx", "mkv webm"),
    "mjpeg": ("mjpeg", "mjpeg mjpg"),
    "mov": ("mpeg4", "3g2 3gp 3gpp f4v m4v mov mp4 qt"),
    "mpeg2video": ("mpeg2video", "m1v m2v"),
    "mpegts": ("mpeg2video", "m2t m2ts mts tod ts"),
    "mpjpeg": ("mjpeg", "mjpeg mjpg"),
    "mxf": ("mpeg2video", "mxf"),
    "nut": ("mpeg4", "nut"),
    "ogg": ("libvpx", "ogm ogv"),
    "rm": ("rv20", "rm rmvb"),
    "vob": ("mpeg2video", "mod mpeg mpg vob"),
    "yuv4mpegpipe": ("rawvideo", "y4m"),
}


def test_every_video_suffix_has_a_tested_format():
    assert {f".{suffix}" for _, names in FORMATS.values() for suffix in names.split()} | {".dav"} == VIDEO_SUFFIXES


@pytest.mark.parametrize("muxer", FORMATS)
def test_every_video_suffix_opens(tmp_path, muxer):
    codec, suffixes = FORMATS[muxer]
    frames, file = make_moving_frames(4, (720, 576) if muxer == "dv" else (64, 48)), io.BytesIO()
    with av.open(file, "w", format=muxer) as container:
        stream = container.add_stream(codec, rate=25, options=dict(FAST_ENCODER_OPTIONS.get(codec, {})))
        stream.cctx.height, stream.cctx.width = frames.shape[1:3]
        stream.cctx.pix_fmt = {"mjpeg": "yuvj420p", "gif": "rgb8"}.get(codec, "yuv420p")
        for frame in [*(av.VideoFrame.from_ndarray(pixels, "rgb24") for pixels in frames), None]:
            container.mux(stream.encode(frame))
    for suffix in suffixes.split():
        (path := tmp_path / f"a.{suffix}").write_bytes(file.getvalue())
        assert fastvar.read_frames(path).shape == frames.shape


def test_concatenated_jpeg_files_open(tmp_path):
    with (path := tmp_path / "a.mjpg").open("wb") as file:
        for frame in (frames := make_moving_frames(30)):
            Image.fromarray(frame).save(file, "JPEG", quality=95)
    assert np.abs(fastvar.read_frames(path, [29, 3]).numpy() - frames[[29, 3]].astype(int)).mean() < 4


def test_dahua_recording_opens(tmp_path):
    raw_path = write_video(tmp_path / "a.h264", 30, g=10, bf=0)
    with av.open(raw_path) as source, (path := tmp_path / "a.dav").open("wb") as file:
        for index, packet in enumerate(packet for packet in source.demux() if packet.size):
            extension = bytes([0x80, 0, 64 // 8, 48 // 8, 0x81, 0, 8, 25]) * packet.is_keyframe  # size, codec and rate
            size, date = 32 + len(extension) + packet.size, 24 << 26 | 5 << 22 | 6 << 17 | index // 25
            header = struct.pack(
                "<4sB3x3IHBx", b"DHAV", 0xFC + packet.is_keyframe, index, size, date, 40 * index, len(extension)
            )
            file.write(header + extension + bytes(packet) + struct.pack("<4sI", b"dhav", size))
    assert np.array_equal(fastvar.read_frames(path, [25, 4]), decode_all_frames(raw_path)[[25, 4]])
    assert fastvar.read_frames(path).timestamps == pytest.approx(np.arange(30) / 25)


def test_oversized_mjpeg_names_the_limit(tmp_path):
    Image.new("L", (8400, 8400)).save(path := tmp_path / "a.mjpeg", "JPEG")
    with pytest.raises(VideoError, match="8400×8400 frames are over the limit"):
        fastvar.read_frames(path)


def test_videos_are_written_without_libx264(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mkv", 4, timestamps=[0, 1, 5, 6])
    monkeypatch.setattr(av, "codecs_available", av.codecs_available - {"libx264", "libopenh264"})
    write_annotated_video(path, [Segment(0, 0.28, "a", 1.0)], tmp_path / "annotated.mp4")
    with open_preview_writer(tmp_path / "flow.mp4", (16, 16), np.arange(3) / 25) as append_fields:
        append_fields(np.zeros((2, 2, 16, 16), np.uint8))
    assert fastvar.read_frames(tmp_path / "annotated.mp4").timestamps == pytest.approx([0, 0.04, 0.2, 0.24])
    with av.open(tmp_path / "flow.mp4") as container:
        assert (container.streams[0].codec_context.name, container.streams[0].frames) == ("mpeg4", 2)
