"""A whole training step (forward, backward, clipping, optimizer), and inference."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.lower_bound import measure_lower_bound
from benchmarks.timing import DEVICE, DTYPE, ON_GPU, format_dtype, wrap_in_cuda_graph
from benchmarks.trainers import Case, TrainStepBenchmark
from fastvar.devices.selection import use_autocast


def mark_slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


MCN = Case("mcn", 16 if ON_GPU else 2, 16)
FLOW = Case("flow", 16 if ON_GPU else 4, 3)
MDF = Case("mdf", 8 if ON_GPU else 1, 17)
SMALL_MCN, SMALL_FLOW, SMALL_MDF = Case("mcn", 6, 12, 96), Case("flow", 6, 3, 96), Case("mdf", 2, 9, 96)
FINE_TUNING_MCN = Case("mcn", 4, 8, 128, "resnet18", True)
FINE_TUNING_FLOW = Case("flow", 16, 3, 112, "resnet18", True)
FINE_TUNING = [FINE_TUNING_MCN, FINE_TUNING_FLOW]
RESNETS = [replace(case, backbone=name) for case in (MCN, FLOW) for name in ("resnet18", "resnet50")]


def reduce_to_one_video(case):
    return replace(case, videos=1)


# On the CPU, MDF at the paper's size takes minutes.
TRAINING_CASES = [MCN, MDF if ON_GPU else SMALL_MDF, FINE_TUNING_FLOW]
SLOW_TRAINING_CASES = [SMALL_MDF if ON_GPU else MDF, FLOW, SMALL_MCN, SMALL_FLOW, FINE_TUNING_MCN, *RESNETS]


@pytest.mark.parametrize("case", [*TRAINING_CASES, *map(mark_slow, SLOW_TRAINING_CASES)], ids=str)
def test_training_step(case, baseline_forms, compare):
    step_benchmark = TrainStepBenchmark(case)
    step_benchmark.check_logits()
    step_benchmark.check_gradients()
    lower_bound = measure_lower_bound(step_benchmark.vanilla, step_benchmark.clips, DTYPE)
    tuned = {name: step_benchmark.create_tuned_step(compiled) for name, compiled in baseline_forms.items()}
    eager_steps = {"fastvar": step_benchmark.create_fastvar_step(cuda_graph=False), **tuned}
    peak_bytes = {name: step_benchmark.measure_peak_bytes(step) for name, step in eager_steps.items()}
    peak_bytes["lower_bound"] = step_benchmark.get_state_bytes() + step_benchmark.get_weight_bytes()  # no activations
    step = step_benchmark.create_fastvar_step() if ON_GPU else eager_steps["fastvar"]
    step_benchmark.warm_up(step)
    vanilla_step = step_benchmark.create_vanilla_step()
    vanilla_step()
    for checked_step in (step, vanilla_step, *tuned.values()):
        checked_step.check_weights()
    compare(
        f"training step, {case}",
        fastvar=step,
        vanilla=vanilla_step,
        tuned={name: wrap_in_cuda_graph(step) for name, step in tuned.items()},
        peak_bytes=peak_bytes,
        lower_bound=lower_bound,
        items=(case.videos, "videos"),
        is_warm=True,
        rounds=5 if ON_GPU else 3,
    )


@torch.no_grad()
def run_inference(model, clips, dtype):
    with use_autocast(DEVICE, dtype):
        return model(clips)


# Evaluation and prediction run in float32 unless given --amp, so that is timed too, against float32 baselines.
INFERENCE_CASES = [
    *((case, DTYPE) for case in (reduce_to_one_video(MCN), reduce_to_one_video(FLOW))),
    (FINE_TUNING_FLOW, torch.float32),
]
SLOW_INFERENCE_CASES = dict.fromkeys(  # without the duplicates that arise where DTYPE is float32
    [
        *((case, DTYPE) for case in (MCN, FLOW, reduce_to_one_video(MDF), SMALL_MCN, SMALL_FLOW, SMALL_MDF)),
        *((case, DTYPE) for case in (*FINE_TUNING, *map(reduce_to_one_video, RESNETS[:2]), *RESNETS[2:])),
        *((case, torch.float32) for case in (reduce_to_one_video(MCN), FLOW, FINE_TUNING_MCN)),
    ]
)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [*INFERENCE_CASES, *(mark_slow(*pair) for pair in SLOW_INFERENCE_CASES if pair not in INFERENCE_CASES)],
    ids=format_dtype,
)
def test_inference(case, dtype, baseline_forms, compare):
    step_benchmark = TrainStepBenchmark(case)
    step_benchmark.check_logits()
    clips = step_benchmark.clips.to(dtype)
    tuned = {
        name: wrap_in_cuda_graph(
            partial(run_inference, step_benchmark.create_tuned_model(compiled).eval(), clips, dtype)
        )
        for name, compiled in baseline_forms.items()
    }
    compare(
        f"inference, {case}, {format_dtype(dtype)}",
        fastvar=wrap_in_cuda_graph(partial(run_inference, step_benchmark.model.eval(), clips, dtype)),
        vanilla=partial(run_inference, step_benchmark.vanilla.eval(), clips.float().contiguous(), torch.float32),
        tuned=tuned,
        lower_bound=measure_lower_bound(step_benchmark.vanilla, clips, dtype, backward=False),
        items=(case.videos, "videos"),
        rounds=3,
    )
