import shutil
from collections import Counter
from dataclasses import astuple
from itertools import combinations

import pytest

from fastvar import UserError
from fastvar.config.data import DataConfig
from fastvar.datasets.factory import deserialize_dataset, open_dataset, open_test_dataset, serialize_dataset
from fastvar.datasets.validation import load_metadata
from fastvar.structures.samples import Sample
from tests.datasets.layouts.files import write_files, write_test_videos


def get_splits(dataset):
    return dataset.train, dataset.val, dataset.test


def get_filenames(dataset):
    return [[sample.path.name for sample in samples] for samples in get_splits(dataset)]


def assert_disjoint_splits(dataset, get_key):
    for first, second in combinations(get_splits(dataset), 2):
        assert not {get_key(sample) for sample in first} & {get_key(sample) for sample in second}


@pytest.fixture(scope="module")
def grouped_root(tmp_path_factory):
    clips = [f"{label}/v_{label}_g{group:02}_c0{clip}.avi" for label in "ab" for group in range(10) for clip in (1, 2)]
    return write_test_videos(tmp_path_factory.mktemp("grouped"), clips)


@pytest.fixture
def annotated_root(tmp_path):
    return write_test_videos(
        tmp_path, [f"{split}/{label}/{n}.mp4" for split in ("train", "val") for label in "ab" for n in (1, 2)]
    )


def test_generated_split_is_stratified_and_preserves_groups(grouped_root):
    dataset = open_dataset(grouped_root)
    assert dataset.classes == ["a", "b"]
    assert Counter(sample.label for sample in dataset.val) == {0: 2, 1: 2}
    assert all(sum(sample.label == label for sample in dataset.test) in (2, 4, 6) for label in (0, 1))
    assert_disjoint_splits(dataset, lambda sample: sample.path.name[:7])
    assert not dataset.warnings


def test_generated_split_depends_only_on_split_number(grouped_root, tmp_path):
    expected = get_filenames(open_dataset(grouped_root))
    assert get_filenames(open_dataset(shutil.copytree(grouped_root, tmp_path / "moved"))) == expected
    assert get_filenames(open_dataset(grouped_root, DataConfig(holdout=0)))[1:] == [[], expected[2]]
    assert get_filenames(open_dataset(grouped_root, split=2)) != expected


def test_clip_partition_is_stated_in_description(grouped_root):
    dataset = open_dataset(grouped_root, DataConfig(partition="clips", test_share=0.3, holdout=0))
    assert len(dataset.train) + len(dataset.test) == 40 and 6 <= len(dataset.test) <= 18
    assert {s.path.name[:7] for s in dataset.train} & {s.path.name[:7] for s in dataset.test}
    assert "split by clip" in dataset.description


def test_identical_files_share_a_split(tmp_path):
    for path in list(write_test_videos(tmp_path, [f"{label}/{n}.mp4" for label in "ab" for n in range(4)]).glob("*/*")):
        shutil.copy(path, path.with_name(f"copy {path.name}"))
    for split in range(1, 6):
        assert_disjoint_splits(open_dataset(tmp_path, split=split), lambda sample: sample.path.read_bytes())


def test_val_is_the_test_list_when_there_is_no_other(annotated_root):
    write_files(annotated_root, {"test/unlabelled.mp4": (annotated_root / "val/a/1.mp4").read_bytes()})
    dataset = open_dataset(annotated_root)
    directories = [{sample.path.parts[-3] for sample in samples} for samples in get_splits(dataset)]
    assert directories == [{"train"}, {"train"}, {"val"}]
    unlabeled, scarce = dataset.warnings
    assert "unlabelled" in unlabeled.reason and scarce.reason == "only one training video of: a, b"


def test_annotated_splits_are_used_unless_partition_is_groups(annotated_root):
    write_test_videos(annotated_root, ["test/a/1.mp4", "test/b/1.mp4"])
    assert list(map(len, get_splits(open_dataset(annotated_root)))) == [4, 4, 2]
    assert list(map(len, get_splits(open_dataset(annotated_root, DataConfig(partition="groups"))))) == [6, 2, 2]


def test_duplicate_across_annotated_splits_is_excluded(annotated_root, capsys):
    shutil.copy(annotated_root / "train/a/1.mp4", annotated_root / "val/a/copy.mp4")
    dataset = open_dataset(annotated_root, DataConfig(holdout=0))
    (problem,) = dataset.leaked
    assert len(dataset.test) == 4 and dataset.warnings == [problem]
    assert problem.path == str(annotated_root / "val/a/copy.mp4")
    assert f"duplicates the train video {annotated_root}/train/a/1.mp4" in problem.reason
    assert problem.reason in capsys.readouterr().err


def test_unreadable_videos_are_skipped_and_listed(annotated_root):
    dataset = open_dataset(write_files(annotated_root, {"train/a/empty.mp4": "", "val/b/text.avi": "not a video"}))
    assert [problem.path for problem in dataset.skipped] == [
        str(annotated_root / name) for name in ("train/a/empty.mp4", "val/b/text.avi")
    ]
    assert sum(map(len, get_splits(dataset))) == 8


@pytest.fixture
def recordings(tmp_path):
    write_test_videos(tmp_path, [f"{n}.mp4" for n in range(4)], frames=60)
    table = "".join(f"{n}.mp4,sit,1,2\n{n}.mp4,stand,4,5\n" for n in range(4))
    return write_files(tmp_path, {"events.csv": f"path,label,start,end\n{table}0.mp4,sit,70,71\ngone.mp4,sit,0,1\n"})


def test_clips_of_a_recording_share_a_split(recordings):
    dataset = open_dataset(recordings)
    assert_disjoint_splits(dataset, lambda sample: sample.path)
    assert [sample.seconds for sample in dataset.test] == [(1, 2), (4, 5)]
    assert [problem.reason[-8:] for problem in dataset.skipped] == ["line 10)", "line 11)"]
    assert deserialize_dataset(serialize_dataset(dataset)) == dataset


def test_samples_carry_metadata_through_serialization(recordings):
    dataset = open_dataset(recordings)
    sample = dataset.test[0]
    positional = Sample(sample.path, sample.label, sample.group, sample.seconds, sample.frames)
    assert {sample} == {positional}
    assert astuple(sample.metadata)[:3] == pytest.approx((10, 1.0, 1.0))
    assert load_metadata([positional, Sample(recordings / "gone.mp4")]) == [sample.metadata]
    sample.path.unlink()
    stored = deserialize_dataset(serialize_dataset(dataset)).test[0]
    assert (stored.class_name, stored.split, load_metadata([stored])) == ("sit", "test", [sample.metadata])


def test_gaps_become_background(recordings):
    dataset = open_dataset(recordings, DataConfig(background=True))
    assert dataset.classes == ["background", "sit", "stand"]
    gaps = [edge for sample in dataset.test if sample.label == 0 for edge in sample.seconds]
    assert gaps == pytest.approx([0, 1, 2, 3, 3, 4, 5, 6])
    assert_disjoint_splits(dataset, lambda sample: sample.path)


def test_recording_across_annotated_splits_yields_warning(recordings):
    table = "path,label,start,end,split\n0.mp4,a,0,2,train\n1.mp4,b,0,2,train\n0.mp4,a,1,3,test\n1.mp4,b,2,4,test\n"
    dataset = open_dataset(write_files(recordings, {"events.csv": table}))
    overlap, shared, *_ = dataset.warnings
    assert dataset.leaked == [overlap] and [sample.seconds for sample in dataset.test] == [(2, 4)]
    assert overlap.path.endswith("0.mp4") and "duplicates" in overlap.reason
    assert "share a group or recording" in shared.reason


@pytest.mark.parametrize(
    ("videos", "files", "options", "message"),
    [
        (["a/1.mp4", "a/2.mp4"], {}, {}, "only one class to train on, 'a'"),
        (["a/1.mp4", "a/2.mp4"], {"b/1.mp4": ""}, {}, "only one class.*1 videos are unusable"),
        ([], {"a/1.mp4": "", "b/1.mp4": ""}, {}, "none of the 2 videos"),
        (["1.mp4", "2.mp4"], {}, {}, "unlabelled"),
        (["train/1.mp4", "test/a/1.mp4"], {}, {}, "train split .* is unlabelled"),
        (["val/a/1.mp4", "test/b/1.mp4"], {}, {}, "no train split"),
        (["a/1.mp4", "b/1.mp4"], {}, {}, "nothing to test on"),
        (["1.mp4", "2.mp4"], {"l.csv": "path,label,split\n1.mp4,a,train\n2.mp4,b,"}, {}, "line 3: has no split"),
        (["train/a/1.mp4", "test/a/1.mp4"], {}, {"split": 2}, "--split 2"),
        (["a/1.mp4"], {}, {"test_share": 1}, "data.test_share"),
        (["a/1.mp4"], {}, {"background": True}, "data.background"),
    ],
)
def test_open_dataset_rejects_untrainable_data(tmp_path, videos, files, options, message):
    settings = {key: value for key, value in options.items() if key != "split"}
    with pytest.raises(UserError, match=message):
        open_dataset(
            write_files(write_test_videos(tmp_path, videos), files), DataConfig(**settings), options.get("split", 1)
        )


def test_open_test_dataset_matches_classes_by_name(annotated_root):
    samples = open_test_dataset(annotated_root, ["c", "B", "A"]).test
    assert [(s.path.parts[-3], s.path.parts[-2], s.label) for s in samples[::2]] == [("val", "a", 2), ("val", "b", 1)]
    assert [sample.label for sample in open_test_dataset(annotated_root / "train", ["b", "a"]).test] == [1, 1, 0, 0]
    with pytest.raises(UserError, match="does not know: b"):
        open_test_dataset(annotated_root, ["a", "c"])


def test_deserialize_dataset_rejects_newer_version():
    with pytest.raises(UserError, match="newer"):
        deserialize_dataset('{"version": 2}')


def test_real_ucf(real_data):
    dataset = open_dataset(real_data / "ucf10")
    assert (len(dataset.classes), len(dataset.train) + len(dataset.val), len(dataset.test)) == (10, 180, 69)
    assert not dataset.skipped and not dataset.warnings
