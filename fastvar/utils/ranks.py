"""This process's position among those of one command, from the environment variables that torchrun sets."""

import os


def is_distributed_launch() -> bool:
    """Return whether torchrun, or a launcher that also starts one process for each device, started this process.

    `RANK` alone does not tell: Kubeflow sets it to the number of a node.
    """
    return "LOCAL_RANK" in os.environ


def get_rank() -> int:
    """Return the index of this process among the processes of all machines."""
    return int(os.environ.get("RANK", 0))


def get_world_size() -> int:
    """Return the number of processes on all machines. `WORLD_SIZE` is ignored without `RANK`."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def get_local_rank() -> int:
    """Return the index of this process among the processes of this machine."""
    return int(os.environ.get("LOCAL_RANK", 0))


def get_local_world_size(default: int = 1) -> int:
    """Return the number of processes on this machine, or `default` if the launcher does not report it."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", default))
