import pytest

from fastvar import UserError
from fastvar.datasets.layouts.detection import read_layout
from tests.datasets.layouts.files import get_rows, write_files, write_frame_directories


@pytest.mark.parametrize(
    "expected",
    [
        [("run/a (1).MP4", "run", ""), ("walk/b.avi", "walk", "")],
        [("download/UCF-101/run/a.avi", "run", ""), ("download/UCF-101/walk/b.avi", "walk", "")],
        [("Train/run/a.mp4", "run", "train"), ("Validation/run/b.mp4", "run", "val"), ("test/c.mp4", "", "test")],
        [("run/test/a.mp4", "run", "test"), ("run/train/b.mp4", "run", "train"), ("w/train/c.mp4", "w", "train")],
        [("bus/a.mp4", "bus", ""), ("test/c.mp4", "test", ""), ("train/b.mp4", "train", "")],
        [("train/run/a.mp4", "run", ""), ("train/walk/b.mp4", "walk", "")],
        [("test/a.mp4", "", "test"), ("train/b.mp4", "", "train")],
        [("dive/v_dive_01/v_dive_01_01.mpg", "dive", ""), ("dive/v_dive_02/v_dive_02_01.mpg", "dive", "")],
        [("run/a.mp4", "run", ""), ("stray.mp4", "", ""), ("walk/b.mp4", "walk", "")],
        [("run/a.mp4", "run", "")],
        [("dive/v_dive_01/v_dive_01_01.mpg", "dive", "")],
    ],
)
def test_labels_and_splits_come_from_directories(tmp_path, expected):
    write_files(tmp_path, [row[0] for row in expected])
    assert get_rows(read_layout(tmp_path), tmp_path, "split") == expected


def test_read_layout_ignores_unrelated_files(tmp_path):
    write_files(
        tmp_path, ["a/1.mp4", "b/2.mp4", "a/._1.mp4", "a/Thumbs.db", "a/1.jpg", ".git/x.mp4", "__MACOSX/a/1.mp4"]
    )
    write_files(
        tmp_path, {"README.txt": "Filmed in 2024 12\n", "notes.csv": "when,where\n1,2\n", "a/1.txt": "1.mp4 0\n"}
    )
    write_files(tmp_path, {"runs/first/scores.csv": "path,label\na/1.mp4,b\n"})
    write_frame_directories(tmp_path, ["a/1", "b/thumbnails"])
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert get_rows(read_layout(tmp_path), tmp_path) == [("a/1.mp4", "a"), ("b/2.mp4", "b")]


def test_frame_directories_are_clips(tmp_path):
    write_frame_directories(tmp_path, ["a/x", "b/y"])
    assert get_rows(read_layout(tmp_path), tmp_path) == [("a/x", "a"), ("b/y", "b")]


def test_class_subdirectories_are_groups(tmp_path):
    write_files(tmp_path, ["a/ann/1.mp4", "a/ann/2.mp4", "a/bo/3.mp4", "b/videos/4.mp4", "b/videos/5.mp4"])
    first, second, third, *ungrouped = (sample.group for sample in read_layout(tmp_path).samples)
    assert first == second != third
    assert ungrouped == ["", ""]


@pytest.mark.parametrize(
    "expected",
    [
        {"test/left/Ann/1.mp4": "ann", "train/left/ann/2.mp4": "ann", "train/right/bo/3.mp4": "bo"},
        {"a/ann/1.mp4": "ann", "b/ann/2.mp4": "ann", "b/bo/3.mp4": "bo"},
        {"left/rgb/1.mp4": "", "right/rgb/2.mp4": ""},
        {"left/left/1.mp4": "", "right/right_clips/2.mp4": ""},
    ],
)
def test_subject_directory_is_one_group_across_classes_and_splits(tmp_path, expected):
    rows = get_rows(read_layout(write_files(tmp_path, list(expected))), tmp_path, "group")
    assert {path: group for path, _, group in rows} == expected


def test_directory_outside_splits_yields_warning(tmp_path):
    annotations = read_layout(write_files(tmp_path, ["train/a/1.mp4", "test/a/2.mp4", "extra/a/3.mp4"]))
    assert len(annotations.samples) == 2
    assert [problem.path for problem in annotations.warnings] == [str(tmp_path / "extra")]


def test_class_spellings_are_canonicalized(tmp_path):
    write_files(tmp_path, ["train/Push Up/1.mp4", "train/Push Up/2.mp4", "test/push_up/3.mp4"])
    assert {sample.class_name for sample in read_layout(tmp_path).samples} == {"Push Up"}


@pytest.mark.parametrize(
    ("files", "dataset_path", "message"),
    [
        ([], "nowhere", "nowhere does not exist"),
        (["a/notes.doc"], "", "no videos in"),
        (["hmdb/wave.rar"], "", r"Unpack .*wave\.rar"),
        (["a.mp4"], "a.mp4", "is one video"),
        (["a.xlsx"], "a.xlsx", "as CSV"),
        (["a.txt"], "a.txt", "lists no videos"),
    ],
)
def test_read_layout_rejects_invalid_paths(tmp_path, files, dataset_path, message):
    with pytest.raises(UserError, match=message):
        read_layout(write_files(tmp_path, files) / dataset_path)
