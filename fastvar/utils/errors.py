"""The errors that a user can act on."""


class UserError(Exception):
    """An error in the input or the environment. The message names the file, line or option, and the fix."""


class VideoError(UserError):
    """One video is unusable. A command that processes many videos skips it, reports it and continues.

    Args:
        path: The file or directory, or None for frames in memory.
        reason: The message, without the path.
    """

    def __init__(self, path: object, reason: str) -> None:
        self.path, self.reason = str(path or "the video"), reason
        super().__init__(self.path, reason)

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class CudaKernelError(UserError):
    """A CUDA kernel could not be compiled, loaded or launched. The CPU kernels are not affected."""
