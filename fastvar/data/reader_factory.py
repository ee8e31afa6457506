"""Selects the reader for a stream's data settings and device."""

from dataclasses import replace

from fastvar.data.cpu_reader import CpuClipReader
from fastvar.data.dali.policy import uses_dali
from fastvar.data.flow.reader import FlowClipReader
from fastvar.data.reader import ClipReader, ReaderSettings
from fastvar.devices.cuda_runtime import resolve_device_index


def create_clip_reader(settings: ReaderSettings) -> ClipReader:
    """Return the reader for `settings`. Its own `settings.device` has an index if it is a GPU."""
    settings = replace(settings, device=resolve_device_index(settings.device))
    if settings.config.is_flow:
        return FlowClipReader(settings)
    if uses_dali(settings.config, settings.device, settings.training):
        from fastvar.data.dali.reader import DaliClipReader

        return DaliClipReader(settings)
    return CpuClipReader(settings)
