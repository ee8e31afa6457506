"""The stages of the report, most valuable first."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    """`function` is "module.name" in this package. It takes a `StageContext`, then `arguments`."""

    function: str
    arguments: tuple = ()
    timeout_seconds: float = 120  # for its measurements, after its preparation


STAGES = {
    "mcn-fastvar": Stage("training.measure_fastvar", ("mcn",)),
    "mcn-compiled": Stage("training.measure_compiled", ("mcn",)),
    "mcn-eager": Stage("training.measure_eager", ("mcn",)),
    "mdf-fastvar": Stage("training.measure_fastvar", ("mdf",)),
    "mdf-compiled": Stage("training.measure_compiled", ("mdf",)),
    "mdf-eager": Stage("training.measure_eager", ("mdf",)),
    "md3d": Stage("kernels.measure_md3d"),
    "stem": Stage("kernels.measure_stem"),
    "tvl1": Stage("kernels.measure_tvl1"),
    "cold-ucf10": Stage("commands.measure_default_recipe", timeout_seconds=900),
    "cold-demo": Stage("commands.measure_demo", timeout_seconds=300),
    "cold-mcn": Stage("commands.measure_mcn_start", timeout_seconds=300),
    "check": Stage("commands.run_check", timeout_seconds=300),
    "tests": Stage("commands.run_gpu_tests", timeout_seconds=900),
}


def match_stages(patterns):
    """Return the names of the stages that equal one of `patterns` or have it on one side of their hyphen."""
    if unknown := [p for p in patterns if not any(p in (name, *name.split("-")) for name in STAGES)]:
        raise ValueError(f"no stage matches {unknown[0]!r}; the stages are {', '.join(STAGES)}")
    return [name for name in STAGES if {name, *name.split("-")} & set(patterns)]
