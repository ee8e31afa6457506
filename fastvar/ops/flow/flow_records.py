"""The in-memory format of a quantized flow field.

A record holds uint8 [H, W, 2]. For the motion crop it also holds a speed map, float32 [⌈H/4⌉, ⌈W/4⌉]: the length of
every fourth vector after subtracting the camera's motion, which is estimated as the median. Both parts start at
multiples of `RECORD_ALIGNMENT` bytes. csrc/common/flow_record.h mirrors this layout.
"""

import torch
from torch import Tensor

from fastvar.ops.core import extension
from fastvar.ops.dispatch import are_kernels_enabled

SPEED_STRIDE = 4
RECORD_ALIGNMENT = 16


def get_speed_map_size(size: tuple[int, int]) -> tuple[int, int]:
    """Return the (width, height) of the speed map of a field whose `size` is (W, H)."""
    return -(-size[0] // SPEED_STRIDE), -(-size[1] // SPEED_STRIDE)


def get_speed_map_bytes(size: tuple[int, int]) -> slice:
    """Return the range of a record's bytes that holds its speed map."""
    column_count, row_count = get_speed_map_size(size)
    offset = _align(2 * size[0] * size[1])
    return slice(offset, offset + 4 * column_count * row_count)


def get_record_length(size: tuple[int, int], has_speed_map: bool) -> int:
    """Return the length in bytes of the record of a field whose `size` is (W, H)."""
    speed_map_bytes = get_speed_map_bytes(size)
    return _align(speed_map_bytes.stop) if has_speed_map else speed_map_bytes.start


def build_records(fields: Tensor, has_speed_map: bool) -> Tensor:
    """Convert `fields`, uint8 [P, 2, H, W], to records, uint8 [P, record length], on the same device."""
    if not (fields.is_cpu and are_kernels_enabled()):
        return build_records_reference(fields, has_speed_map)
    records = _allocate_records(fields, has_speed_map)
    extension.call("flow_build_records", fields.contiguous(), has_speed_map, records)
    return records


def build_records_reference(fields: Tensor, has_speed_map: bool) -> Tensor:
    """`build_records` in PyTorch operators. The two agree bit for bit, except in the padding."""
    height, width = fields.shape[2:]
    records = _allocate_records(fields, has_speed_map)
    records[:, : 2 * height * width].unflatten(1, (height, width, 2)).copy_(fields.movedim(1, -1))
    if has_speed_map:
        motion = fields[..., ::SPEED_STRIDE, ::SPEED_STRIDE].float()
        motion -= compute_median(motion[..., ::2, ::2].flatten(2))[..., None, None]
        speed_maps = records[:, get_speed_map_bytes((width, height))].view(torch.float32)
        # In float64, because PyTorch's float32 square root is not correctly rounded on every device.
        speed_maps.copy_(motion.square_().sum(1, dtype=torch.float64).sqrt_().flatten(1))
    return records


def compute_median(values: Tensor) -> Tensor:
    """Return the median over the last axis. For an even count, it is the mean of the two middle values."""
    ordered, count = values.sort().values, values.shape[-1]
    return (ordered[..., (count - 1) // 2] + ordered[..., count // 2]) / 2


def _allocate_records(fields: Tensor, has_speed_map: bool) -> Tensor:
    return fields.new_empty(len(fields), get_record_length((fields.shape[3], fields.shape[2]), has_speed_map))


def _align(byte_count: int) -> int:
    return -(-byte_count // RECORD_ALIGNMENT) * RECORD_ALIGNMENT
