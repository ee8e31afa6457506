"""Every operation that has a kernel."""

import pkgutil
from importlib import import_module

from fastvar import ops
from fastvar.ops.dispatch import OPERATIONS, Operation


def load_operations() -> dict[str, Operation]:
    """Import every module of `fastvar.ops`, which registers its operations, and return them by name."""
    for module in pkgutil.walk_packages(ops.__path__, "fastvar.ops."):
        if not module.name.startswith("fastvar.ops.tuning") and "triton" not in module.name:
            import_module(module.name)
    return dict(sorted(OPERATIONS.items()))
