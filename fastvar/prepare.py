"""Fill the cache ahead of training: optical flow, and small copies of the videos for an RGB stream that trains epochs.

It can be stopped and run again at any time. Under torchrun, each process takes one shard of the videos.

examples:
  fastvar prepare my_videos && fastvar train --amp --data my_videos
  fastvar prepare my_videos --config mdf && fastvar train --amp --data my_videos --config mdf data.prepared=true
  torchrun --nproc-per-node 4 -m fastvar.prepare my_videos --config htsnet
"""

import argparse
import sys

from fastvar.cli import add_kernels_argument, execute_command
from fastvar.structures.samples import DEFAULT_SPLIT_NUMBER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.add_argument("path", metavar="PATH", help="a directory of labeled videos, or a list of them")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, as for fastvar train")
    parser.add_argument("--config", default="default", metavar="NAME|FILE", help="the recipe that will be trained")
    parser.add_argument(
        "--split", type=int, default=DEFAULT_SPLIT_NUMBER, metavar="N", help="which of the official splits (default: 1)"
    )
    parser.add_argument("--device", default="auto", metavar="D", help="where flow is solved; use that of training")
    add_kernels_argument(parser)


def run_command(args: argparse.Namespace) -> int:
    """Fill the cache for the data set `args.path`. Return 1 if the cache is too small, else 0."""
    from functools import partial

    from fastvar.datasets.factory import open_dataset
    from fastvar.devices.distributed import join_process_group
    from fastvar.recipes.config import load_config
    from fastvar.training.auto_config import resolve_crop
    from fastvar.training.cache_warmup import warm_cache
    from fastvar.utils.console import print_notice

    config = load_config(args.config, args.overrides)
    with join_process_group(args.device) as (group, device):
        dataset = group.run_on_main_process(partial(open_dataset, args.path, config.data, args.split))
        data_configs = [
            resolve_crop(stream.data, dataset.train)
            for stream in config.streams.values()
            if stream.data.is_flow or stream.can_read_prepared
        ]
        results = [warm_cache(dataset, data_config, device, group) for data_config in data_configs]
    if group.is_main_process:
        if not data_configs:
            print_notice("There is nothing to prepare: this config reads each video once, and uses no optical flow.")
        for data_config, result in zip(data_configs, results, strict=True):
            for problem in result.skipped:
                print_notice(f"skipped: {problem.path}: {problem.reason}")
            description = "Optical flow" if data_config.is_flow else "Training copies"
            print(f"{description}: {result.ready_count:,} of {result.total_count:,} videos are in the cache.")
            if not data_config.is_flow and not data_config.prepared:
                print_notice("To train from the copies, add data.prepared=true to the train command.")
    return int(any(result.ready_count + len(result.skipped) < result.total_count for result in results))


if __name__ == "__main__":
    execute_command("prepare", sys.modules[__name__])
