from pathlib import Path

import pytest

from fastvar.metrics.folds import assign_folds
from fastvar.structures.samples import Sample


def create_cuts(path, labels):
    return [Sample(Path(path), label, seconds=(index, index + 1)) for index, label in enumerate(labels)]


def test_groups_and_files_are_not_divided():
    samples = create_cuts("a", [0, 1] * 3) + create_cuts("b", [0, 1] * 2)
    samples += [Sample(Path(name), 2, "group") for name in "cd"]
    assert assign_folds(samples).tolist() == [0] * 6 + [1] * 4 + [2] * 2


def test_dominant_group_is_divided_into_contiguous_blocks_of_each_class():
    samples = create_cuts("a", [0] * 10 + [1] * 5)[::-1] + create_cuts("b", [0, 1])
    assert assign_folds(samples).tolist() == [4, 3, 2, 1, 0, 4, 4, 3, 3, 2, 2, 1, 1, 0, 0, 5, 5]


@pytest.mark.parametrize("count", [1, 5])
def test_one_recording_for_each_class_is_divided(count):
    samples = create_cuts("a", [0] * count) + create_cuts("b", [1] * count)
    assert assign_folds(samples).tolist() == list(range(2 * count))
