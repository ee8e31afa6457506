"""Launches md3d's kernels through the mock driver at `sys.argv[1]`, and prints what happens as lines of JSON."""

import ctypes
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from fastvar.ops.core import extension


def print_event(event, **fields):
    ctypes.CDLL(None).fflush(None)
    print(json.dumps({"event": event, **fields}), flush=True)


def call_kernel(name, device_index, stream, *arguments):
    try:
        extension.load_library().call(name, "cuda", device_index, stream, arguments)
    except Exception as error:
        print_event("error", type=type(error).__name__, message=str(error))


def main():
    x, weights, out = torch.empty(8, 2, 16, 64, 32), torch.empty(27, 32), torch.empty(8, 1, 16, 64, 96)
    driver = ctypes.CDLL(sys.argv[1])  # the extension's dlopen then finds it by its soname
    print_event("start", pointers=[tensor.data_ptr() for tensor in (x, weights, out)])
    for status in ("2", "218"):
        os.environ["MOCK_LOAD_STATUS"] = status
        call_kernel("md3d_forward", 0, 0, x, weights, out)
    del os.environ["MOCK_LOAD_STATUS"]
    call_kernel("md3d_forward", 2, 0, x, weights, out)

    print_event("threads")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda stream: call_kernel("md3d_forward", 0, stream, x, weights, out), range(1, 5)))

    print_event("second_device")
    context = ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    call_kernel("md3d_backward", 1, 7, out, x, weights, x, weights)
    call_kernel("md3d_forward", 1, 7, x[:0], weights, out[:0])
    print_event("end", context_depth=driver.mock_get_context_depth())


if __name__ == "__main__":
    main()
