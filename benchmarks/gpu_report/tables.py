"""Formats the GPU report's raw results as Markdown."""

from functools import partial
from typing import NamedTuple

from benchmarks.gpu_report.stages import STAGES
from benchmarks.markdown import format_duration, format_environment, format_table
from benchmarks.result_files import get_value

MODELS = ("mcn", "mdf")
FIRST_STEP_COMMANDS = {"cold-demo": "the demo", "cold-ucf10": "the default recipe", "cold-mcn": "MCN"}


class Row(NamedTuple):
    """`is_met` is None if a measurement that decides it is missing."""

    title: str
    target: str
    measured: str = ""
    baseline: str = ""
    is_met: bool | None = None


def get_baselines(results, model, measurement_name, key):
    """Return the measured values of the tuned baseline, by form: "compiled" and "eager"."""
    values = {form: get_value(results, f"{model}-{form}", measurement_name, key) for form in ("compiled", "eager")}
    return {form: value for form, value in values.items() if value is not None}


def decide_target(is_met, baselines):
    """A target is met only against torch.compile, but a miss against the eager baseline is final."""
    return is_met if "compiled" in baselines or not is_met else None


def create_files_row(results, model, measurement_name, title, min_ratio):
    videos = get_value(results, f"{model}-fastvar", measurement_name, "videos") or title
    title = title if title in videos or measurement_name == "files_1080p" else videos.partition(", ")[2]
    row = Row(f"Files to weights, {model.upper()}, {title}", f"≥ {min_ratio:g}×")
    rate = get_value(results, f"{model}-fastvar", measurement_name, "videos_per_second")
    if rate is not None:
        row = row._replace(measured=f"{rate:.1f} videos/s")
    if baselines := get_baselines(results, model, measurement_name, "videos_per_second"):
        form = max(baselines, key=baselines.get)
        row = row._replace(baseline=f"{baselines[form]:.1f} videos/s, DALI + {form}")
        if (nvdec_busy := get_value(results, f"{model}-{form}", measurement_name, "nvml_nvdec_busy")) is not None:
            row = row._replace(baseline=f"{row.baseline}, NVDEC {nvdec_busy:.0%} busy")
        if rate is not None:
            ratio = rate / baselines[form]
            row = row._replace(
                measured=f"{row.measured}, **{ratio:.2f}×**", is_met=decide_target(ratio >= min_ratio, baselines)
            )
    return row


def create_step_rows(results, model):
    tuned_row = Row(f"Training step, {model.upper()}", "≥ 1.5×, or ≤ 110% of its convolutions")
    vanilla_row = Row(f"Training step, {model.upper()}, against vanilla", "≥ 4×")
    if (seconds := get_value(results, f"{model}-fastvar", "step", "seconds")) is None:
        return [tuned_row, vanilla_row]
    measured, baseline, is_met = [format_duration(seconds)], [], None
    if baselines := get_baselines(results, model, "step", "seconds"):
        ratio = min(baselines.values()) / seconds
        measured.append(f"**{ratio:.2f}×**")
        baseline += [f"{format_duration(value)} {form}" for form, value in baselines.items()]
        is_met = decide_target(ratio >= 1.5, baselines)
    if convolution_seconds := get_value(results, f"{model}-eager", "convolutions", "seconds"):
        measured.append(f"{seconds / convolution_seconds:.0%} of its convolutions")
        baseline.append(f"{format_duration(convolution_seconds)} convolutions")
        is_met = seconds <= 1.1 * convolution_seconds or is_met
    vanilla_row = vanilla_row._replace(measured=measured[0])
    if vanilla_seconds := get_value(results, f"{model}-eager", "vanilla_step", "seconds"):
        vanilla_row = compare_seconds(vanilla_row, seconds, vanilla_seconds, 4)
    return [tuned_row._replace(measured=", ".join(measured), baseline=", ".join(baseline), is_met=is_met), vanilla_row]


def compare_seconds(row, seconds, baseline_seconds, min_ratio):
    ratio = baseline_seconds / seconds
    measured = f"{format_duration(seconds)}, **{ratio:.2f}×**"
    return row._replace(measured=measured, baseline=format_duration(baseline_seconds), is_met=ratio >= min_ratio)


def create_first_step_row(results, stage_name):
    row = Row(f"Time to the first step, cold, {FIRST_STEP_COMMANDS[stage_name]}", "≤ 15 s")
    if (seconds := get_value(results, stage_name, "run", "first_step_seconds")) is not None:
        row = row._replace(measured=f"**{seconds:.1f} s**", is_met=seconds <= 15)
    get_compile_value = partial(get_value, results, "mcn-compiled", "first_step")
    if stage_name == "cold-mcn" and get_compile_value("seconds"):
        cache_state = "a warm" if get_compile_value("cached") else "an empty"
        row = row._replace(baseline=f"{get_compile_value('seconds'):.0f} s compiled, from {cache_state} cache")
    return row


def create_md3d_rows(results):
    bandwidth_row = Row("MD3DCNN, forward and backward, all taps", "≥ 80% of copy bandwidth")
    compile_row = Row("MD3DCNN against `torch.compile`", "≥ 2×")
    record = results["stages"].get("md3d", {})
    taps = list(record.get("measurements", {}).values())
    if not taps or any("error" in entry for entry in (record, *taps)):
        return [bandwidth_row, compile_row]
    total = {key: sum(tap[key] for tap in taps) for key in ("fastvar", "compiled", "copy", "bytes")}
    fraction = total["copy"] / total["fastvar"]
    bandwidth_row = bandwidth_row._replace(
        measured=f"{total['bytes'] / total['fastvar'] / 1e9:,.0f} GB/s, **{fraction:.0%}**",
        baseline=f"{total['bytes'] / total['copy'] / 1e9:,.0f} GB/s",
        is_met=fraction >= 0.8,
    )
    return [bandwidth_row, compare_seconds(compile_row, total["fastvar"], total["compiled"], 2)]


def create_stem_row(results):
    row, get_seconds = Row("Reshape + 3D stem, against vanilla", "≥ 2×"), partial(get_value, results, "stem", "seconds")
    if get_seconds("fastvar") is None:
        return row
    row = compare_seconds(row, get_seconds("fastvar"), get_seconds("vanilla"), 2)
    tuned = [f"{format_duration(get_seconds(n))} {n}" for n in ("channels-last", "compiled") if get_seconds(n)]
    return row._replace(baseline=", ".join([f"{row.baseline} vanilla", *tuned]))


def create_tvl1_row(results):
    row, get_rate = Row("TV-L1 at 340×256", "≥ 5,000 pairs/s"), partial(get_value, results, "tvl1", "pairs_per_second")
    if (rate := get_rate("fastvar")) is None:
        return row
    baseline = f"{get_rate('pytorch'):.1f} pairs/s in PyTorch"
    return row._replace(measured=f"**{rate:,.0f} pairs/s**", baseline=baseline, is_met=rate >= 5000)


def create_default_recipe_rows(results):
    time_row = Row("`train --amp --data ucf10`, cold cache", "≤ 45 s")
    busy_row = Row("GPU busy, of its training time", "≥ 85%")
    get_run_value = partial(get_value, results, "cold-ucf10", "run")
    if (seconds := get_run_value("wall_seconds")) is not None:
        measured = [f"**{seconds:.1f} s**", f"top-1 {get_run_value('top1'):.1%}"]
        measured += filter(None, [results["stages"]["cold-ucf10"].get("case")])
        time_row = time_row._replace(measured=", ".join(measured), is_met=seconds <= 45)
    if (busy := get_run_value("gpu_busy")) is not None:
        measured = [f"**{busy:.0%}**"]
        if (nvml_busy := get_run_value("nvml_gpu_busy")) is not None:
            measured.append(f"{nvml_busy:.0%} by NVML")
        if host_seconds := get_run_value("host_seconds_per_step"):
            measured.append(f"{format_duration(host_seconds)} of interpreter time a step")
        busy_row = busy_row._replace(measured=", ".join(measured), is_met=busy >= 0.85)
    return [time_row, busy_row]


def create_rows(results):
    """Return a `Row` for every target, measured or not."""
    return [
        *(create_files_row(results, model, "files_1080p", "1080p H.264", 2) for model in MODELS),
        *(create_files_row(results, model, "files_ucf101", "UCF101", 1.5) for model in MODELS),
        *(row for model in MODELS for row in create_step_rows(results, model)),
        *(create_first_step_row(results, stage_name) for stage_name in FIRST_STEP_COMMANDS),
        *create_md3d_rows(results),
        create_stem_row(results),
        create_tvl1_row(results),
        *create_default_recipe_rows(results),
    ]


def describe_stage(name, record):
    """Return the cells of a stage: its name, inputs, outcome and origin."""
    if record is None:
        return [f"`{name}`", "", "Not run", ""]
    measurements = record["measurements"]
    problems = [f"Skipped: {record['skipped']}"] if "skipped" in record else []
    entries = {"Failed": record} | {f"{key} failed": values for key, values in measurements.items()}
    problems += [f"{prefix}: {entry['error']}" for prefix, entry in entries.items() if "error" in entry]
    run = measurements.get("run", {})
    outcome = (
        f"Top-1 {run['top1']:.1%} in {run['wall_seconds']:.0f} s" if "top1" in run else run.get("summary", "Passed")
    )
    inputs = ", ".join(record[key] for key in ("case", "dtype") if key in record)
    return [
        f"`{name}`",
        inputs,
        "; ".join(problems) or outcome,
        ", ".join(filter(None, [record["date"], record["commit"]])),
    ]


def format_results(results):
    """Return the Markdown section of one results file."""
    environment = results["environment"]
    result_labels = {True: "Met", False: "**Missed**", None: "Not measured"}
    rows = [[*row[:-1], result_labels[None if environment["tiny"] else row.is_met]] for row in create_rows(results)]
    stages = [describe_stage(name, results["stages"].get(name)) for name in STAGES]
    return "\n\n".join(
        [
            f"### {environment['gpu'] or 'No GPU'}{', tiny sizes' * environment['tiny']}",
            format_environment(environment),
            format_table(["", "Target", "fastvar", "Baseline", "Result"], rows),
            format_table(["Stage", "Inputs", "Outcome", "Run"], stages),
        ]
    )
