"""A tensor of frames that carries their times."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class FrameTiming:
    """What a video file says about its frames besides their pixels."""

    intervals: np.ndarray  # float64 [N, 2]: when each frame appears and disappears, in seconds
    pixel_aspect: float = 1.0
    is_nominal: bool = False  # the times of a frame directory, at `DEFAULT_FPS` since no rate was given


class TimedFrames(Tensor):
    """uint8 RGB [N, H, W, 3] with `timestamps`.

    Selecting frames, cropping, `clone`, `contiguous` and moving between devices keep the times. Other operations and
    pickling give a plain tensor.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    timing: FrameTiming

    @classmethod
    def from_tensor(cls, frames: Tensor, timing: FrameTiming) -> Self:
        """Return a tensor with `timing` that shares the memory of `frames`."""
        timed = frames.as_subclass(cls)
        timed.timing = timing
        return timed

    @property
    def timestamps(self) -> np.ndarray:
        """float64 [N]: the time of each frame, in seconds from the first frame of the video."""
        return self.timing.intervals[:, 0]

    def __getitem__(self, key: Any) -> Tensor:
        frames = super().__getitem__(key)
        frame_key, *other_keys = key if isinstance(key, tuple) and key else (key,)
        if frames.ndim != 4 or not all(isinstance(other, slice) or other is ... for other in other_keys):
            return frames
        rows = torch.arange(len(self))[frame_key.cpu() if isinstance(frame_key, Tensor) else frame_key]
        if rows.shape != frames.shape[:1]:
            return frames
        return self.from_tensor(frames, replace(self.timing, intervals=self.timing.intervals[rows.numpy()]))

    def clone(self, **options: Any) -> Self:
        """See `torch.Tensor.clone`."""
        return self.from_tensor(super().clone(**options), self.timing)

    def contiguous(self, *arguments: Any, **options: Any) -> Self:
        """See `torch.Tensor.contiguous`."""
        return self.from_tensor(super().contiguous(*arguments, **options), self.timing)

    def to(self, *arguments: Any, **options: Any) -> Self:
        """See `torch.Tensor.to`."""
        return self.from_tensor(super().to(*arguments, **options), self.timing)

    def cpu(self, *arguments: Any, **options: Any) -> Self:
        """See `torch.Tensor.cpu`."""
        return self.from_tensor(super().cpu(*arguments, **options), self.timing)

    def cuda(self, *arguments: Any, **options: Any) -> Self:
        """See `torch.Tensor.cuda`."""
        return self.from_tensor(super().cuda(*arguments, **options), self.timing)

    def __deepcopy__(self, memo: dict) -> Self:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle a plain tensor, since `torch.load` refuses other classes by default."""
        return self.as_subclass(Tensor).__reduce_ex__(protocol)
