"""From video files to weight updates: an epoch of MCN, beside a DataLoader that feeds tuned PyTorch."""

from benchmarks import loaders
from benchmarks.timing import DEVICE, DTYPE, ON_GPU, wrap_in_cuda_graph
from benchmarks.trainers import Case, TrainStepBenchmark
from benchmarks.videos import select_evenly
from fastvar.utils.thread_pool import get_cpu_count

CASE = Case("mcn", 16 if ON_GPU else 2, 16)
BATCHES = 96 if ON_GPU else 2


def test_files_to_weights(small_videos, baseline_forms, compare):
    name, paths = small_videos[0], select_evenly(small_videos[1], BATCHES * CASE.videos)
    step_benchmark = TrainStepBenchmark(CASE)
    step_benchmark.check_logits()
    loader = loaders.create_fastvar_loader(paths, DEVICE, DTYPE, batch_size=CASE.videos)
    decoder, batches = loaders.create_data_loader(paths, loader, CASE.videos, DTYPE, get_cpu_count() if ON_GPU else 1)
    step = step_benchmark.create_fastvar_step()
    step()
    step_benchmark.warm_up(step)
    for _ in batches:  # starts the DataLoader's workers
        pass

    def run_fastvar_epoch():
        for batch in loader.iterate_epoch(0):
            step(batch.clips)

    def create_baseline_epoch(compiled):
        tuned_step = wrap_in_cuda_graph(step_benchmark.create_tuned_step(compiled))
        tuned_step()

        def epoch():
            for clips in batches:
                step_benchmark.clips.copy_(clips, non_blocking=True)
                tuned_step()

        return epoch

    compare(
        f"files to weights, {CASE}, {name}",
        fastvar=run_fastvar_epoch,
        tuned={f"{decoder}, {form}": create_baseline_epoch(compiled) for form, compiled in baseline_forms.items()},
        items=(len(paths), "videos"),
        is_warm=True,
        rounds=3,
    )
