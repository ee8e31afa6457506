"""The autotuner: checks and times GPU kernels in subprocesses. `fastvar.ops.autotune` is its interface."""
