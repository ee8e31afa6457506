"""Python imports this at startup when its directory is on PYTHONPATH."""

import os
import traceback
from importlib import import_module

try:
    for name in ("tensors", "runtime", "kernels", "dali"):  # torch is patched before fastvar is imported
        import_module(f"tests.devices.simulator.{name}").install_patches()
except Exception:  # `site` would ignore it, and the process would run on the CPU
    traceback.print_exc()
    os._exit(1)
