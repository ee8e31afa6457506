import json
import shutil

import pytest

from fastvar.datasets.factory import open_dataset, serialize_dataset
from fastvar.inference.evaluation import select_test_dataset
from fastvar.runs.model_file import StoredModel
from fastvar.runs.run_directory import RunDirectory
from fastvar.utils.serialization import write_json
from tests.datasets.layouts.files import write_test_videos
from tests.tiny_models import create_tiny_stream


def create_model(dataset):
    """A model without `training_clips`, as 0.3.0 stored them."""
    return StoredModel(dataset.classes, {"rgb": create_tiny_stream("mcn")})


def write_run_record(directory, has_metadata):
    root = write_test_videos(
        directory / "data", [f"{label}/{label}{index}.mp4" for label in "ab" for index in range(4)]
    )
    dataset, run = open_dataset(root), RunDirectory(directory / "run")
    stored = {k: v for k, v in json.loads(serialize_dataset(dataset)).items() if has_metadata or "metadata" not in k}
    videos = {
        str(sample.path.relative_to(root)): [sample.class_name, sample.split, sample.path.stat().st_size]
        for sample in dataset.train + dataset.val + dataset.test
    }
    run.path.mkdir()
    write_json(run.record, "run", {"data": str(root), "split": 1, "videos": videos, "dataset": json.dumps(stored)})
    return run, dataset


@pytest.mark.parametrize("has_metadata", [True, False])
def test_copy_of_the_training_data_is_restricted_to_the_test_list(tmp_path, has_metadata):
    run, dataset = write_run_record(tmp_path, has_metadata)
    selected = select_test_dataset(
        run, create_model(dataset), shutil.copytree(tmp_path / "data", tmp_path / "copy"), None
    )
    assert [sample.path.name for sample in selected.test] == [sample.path.name for sample in dataset.test]


def test_renamed_training_video_is_excluded(tmp_path):
    run, dataset = write_run_record(tmp_path, has_metadata=True)
    other = write_test_videos(tmp_path / "other", ["a/new.mp4", "b/new.mp4"])
    shutil.copy(dataset.train[0].path, other / "a/renamed.mp4")
    selected = select_test_dataset(run, create_model(dataset), other, None)
    assert [sample.path.name for sample in selected.test] == ["new.mp4"] * 2 and len(selected.leaked) == 1
