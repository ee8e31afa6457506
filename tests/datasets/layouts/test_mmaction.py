import pytest

from fastvar import UserError
from fastvar.datasets.layouts.detection import read_layout
from tests.datasets.layouts.files import get_rows, write_files, write_frame_directories, write_test_videos


def read_list(root, text, **extra_files):
    return read_layout(write_files(root, {"list.txt": text, **extra_files}) / "list.txt")


@pytest.mark.parametrize(
    "text",
    [
        "v/drinking (31).mp4 10\nv/b 2.mp4 9\n",
        "\ufeffv\\drinking (31).mp4\t10 \r\n\r\n.\\v\\b 2.mp4\t9",
        '# clips\n"drinking (31).mp4" 10\n"b 2.mp4" 9\n',
        "C:\\data\\V\\Drinking (31).MP4,10\n/elsewhere/v/b 2.mp4,9\n",
        "v/drinking (31) 10\nv/b 2 9\n",
    ],
)
def test_video_lists(tmp_path, text):
    annotations = read_list(write_files(tmp_path, ["v/drinking (31).mp4", "v/b 2.mp4"]), text)
    assert get_rows(annotations, tmp_path) == [("v/drinking (31).mp4", "10"), ("v/b 2.mp4", "9")]
    assert annotations.classes == ["9", "10"]


def test_missing_file_does_not_resolve_to_another_directory(tmp_path):
    write_files(tmp_path, ["videos/run/1.mp4", "videos/walk/2.mp4", "videos/walk/3.mp4", "videos/run/3.mp4"])
    annotations = read_list(tmp_path, "walk/1.mp4 0\n/old/walk/1.mp4 0\n3.mp4 0\nrun/1.mp4 1\n")
    assert [sample.error_message[:9] for sample in annotations.samples] == ["not found", "not found", "could be ", ""]


def test_class_names_come_from_label_map_or_directories(tmp_path):
    write_files(tmp_path, ["walk/a.mp4", "run/b.mp4"])
    text = "walk/a.mp4 1\nrun/b.mp4 2\n"
    assert read_list(tmp_path, text).classes == ["walk", "run"]
    annotations = read_list(tmp_path, text, **{"label_map.txt": "sit down\nstroll\njog\n"})
    assert annotations.classes == ["sit down", "stroll", "jog"]
    assert [sample.class_name for sample in annotations.samples] == ["stroll", "jog"]
    with pytest.raises(UserError, match=r"line 2: label 2 is out of range.*0 to 1"):
        read_list(tmp_path, text, **{"label_map.txt": "stroll\njog\n"})


@pytest.mark.parametrize(
    ("text", "frames"),
    [
        ("a/take 1 6 0\nb/y 6 1", None),
        ("/old/a/take 1/ 0 0\r\n/old/b/y/ 0 1", None),
        ("a/take 1 2 3 0\nb/y 2 3 1", (2, 5)),
    ],
)
def test_frame_directory_lists(tmp_path, text, frames):
    annotations = read_list(write_frame_directories(tmp_path, ["rawframes/a/take 1", "rawframes/b/y"]), text)
    assert get_rows(annotations, tmp_path / "rawframes", "frames") == [("a/take 1", "a", frames), ("b/y", "b", frames)]


def test_video_list_accepts_frame_counts(tmp_path):
    annotations = read_list(write_test_videos(tmp_path, ["a.mp4", "b.mp4"], frames=9), "a.mp4 9 0\nb.mp4 9 1\n")
    assert get_rows(annotations, tmp_path) == [("a.mp4", "0"), ("b.mp4", "1")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.mp4 0 3\nb.mp4 0 2 4", "multi-label"),
        ("a.mp4 0 3\nb.mp4 1 2", "multi-label"),
        ("a.mp4 0 3\nb.mp4 1", "multi-label"),
        ("a.mp4 0\na.mp4 1", "line 2: .*multi-label"),
        ("x 6 1\nx 6 3 5", "multi-label"),
        ("x 6 1 2\nx 6 3 2", "multi-label"),
        ("a.mp4 0\n\nb.mp4\na.mp4 0", "line 3: expected a path and a label"),
        ("a.mp4 0\nb.mp4 one\na.mp4 0", "line 2: expected a path and a label"),
        ("x 6 1\nx 6\nx 6 1", "line 2: expected a path and a frame count and a label"),
        ("a.mp4 0\nb.mp4 -2", "line 2: -2 is out of range"),
    ],
)
def test_read_layout_rejects_invalid_lists(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_list(write_frame_directories(write_test_videos(tmp_path, ["a.mp4", "b.mp4"], frames=9), ["x"]), text)


def test_split_number_selects_mmaction2_lists(tmp_path):
    write_files(tmp_path, ["videos/a/1.mp4", "videos/b/2.mp4"])
    for number, (train, val) in {1: ("a/1.mp4 0", "b/2.mp4 1"), 2: ("b/2.mp4 1", "a/1.mp4 0")}.items():
        write_files(tmp_path, {f"my_train_split_{number}_videos.txt": train, f"my_val_split_{number}_videos.txt": val})
        write_files(tmp_path, {f"my_train_split_{number}_rawframes.txt": "a/1 30 0"})
    expected = [("b/2.mp4", "b", "train"), ("a/1.mp4", "a", "val")]
    assert get_rows(read_layout(tmp_path, 2), tmp_path / "videos", "split") == expected
    assert get_rows(read_layout(tmp_path / "my_train_split_2_videos.txt"), tmp_path / "videos", "split") == expected
    with pytest.raises(UserError, match="--split 3"):
        read_layout(tmp_path, 3)


def test_read_layout_parses_published_lists(real_data, tmp_path):
    for path in (real_data / "splits/tsn").iterdir():
        labels = [line.split()[-1] for line in path.read_text().splitlines()]
        assert len(set(zip(labels, (e.class_name for e in read_layout(path).samples), strict=True))) == len(set(labels))
    for name in ("imgs", "test.mp4"):
        (tmp_path / name).symlink_to(real_data / "formats/mmaction2" / name)
    offsets = read_list(tmp_path, (real_data / "splits/mmaction2/rawframe_test_list_with_offset.txt").read_text())
    assert get_rows(offsets, tmp_path, "frames") == [("imgs", "127", (2, 7))] * 2
    for path in (real_data / "splits/mmaction2").glob("*multi_label.txt"):
        with pytest.raises(UserError, match="multi-label"):
            read_list(tmp_path, path.read_text())


@pytest.mark.parametrize(
    "tails",
    [
        ["Abuse  165  240  -1  -1", "Normal  -1  -1  -1  -1"],
        ["sit\tann", "run\tbo"],
        ["1412 Abuse", "120 Normal"],
        ["sit train", "run test"],
        [",sit,ann", ",run,bo"],
    ],
)
def test_extra_fields_do_not_become_classes(tmp_path, tails):
    text = f"a/1.mp4 {tails[0]}\nb/2.mp4 {tails[1]}\n"
    write_files(tmp_path, {"a/1.mp4": "", "b/2.mp4": "", "annotations.txt": text})
    with pytest.raises(UserError, match=r"line 1: .*more fields.*data\.columns\.label"):
        read_layout(tmp_path)


def test_class_names_may_have_spaces_and_numbers(tmp_path):
    annotations = read_list(write_files(tmp_path, ["a.mp4", "b.mp4"]), "a.mp4 gesture 1\nb.mp4 lift, then drop\n")
    assert get_rows(annotations, tmp_path) == [("a.mp4", "gesture 1"), ("b.mp4", "lift, then drop")]


def test_tsm_lists_with_numeric_names_and_placeholder_test_labels(tmp_path):
    write_files(
        tmp_path, [f"ss-{kind}/{n}/{frame:06}.jpg" for kind in ("frames", "flow") for n in range(4) for frame in (1, 2)]
    )
    lists = {
        "train_videofolder.txt": "0 2 0\n1 2 1\n",
        "test_videofolder.txt": "2 2 0\n3 2 0\n",
        "category.txt": "sit\nrun\n",
    }
    write_files(tmp_path, lists)
    for path in (tmp_path, tmp_path / "train_videofolder.txt"):
        rows = sorted(get_rows(read_layout(path), tmp_path / "ss-frames"))
        assert rows == [("0", "sit"), ("1", "run"), ("2", ""), ("3", "")]
    assert [sample.class_name for sample in read_layout(tmp_path / "test_videofolder.txt").samples] == ["", ""]


def test_test_list_of_class_zero_is_kept_if_its_directory_agrees(tmp_path):
    write_files(tmp_path, ["sit/1.mp4", "sit/2.mp4", "sit/3.mp4", "run/4.mp4"])
    write_files(tmp_path, {"train.txt": "sit/1.mp4 0\nrun/4.mp4 1", "test.txt": "sit/2.mp4 0\nsit/3.mp4 0"})
    assert [sample.class_name for sample in read_layout(tmp_path).samples if sample.split == "test"] == ["sit", "sit"]


def test_numbered_list_accepts_a_split_number(tmp_path):
    write_files(tmp_path, {"1.mp4": "", "2.mp4": "", **{f"my_train_split_{n}.txt": f"{n}.mp4 0" for n in (1, 2)}})
    for name in ("my_train_split_1.txt", "my_train_split_2.txt"):
        annotations = read_layout(tmp_path / name, 2)
        assert annotations.has_numbered_splits
        assert get_rows(annotations, tmp_path) == [("2.mp4", "0")]


def test_json_lists(tmp_path):
    text = '[{"filename": "a.mp4", "label": [1]}, {"filename": "b.mp4", "label": [0]}]'
    write_files(tmp_path, {"a.mp4": "", "b.mp4": "", "train.json": text})
    assert get_rows(read_layout(tmp_path), tmp_path) == [("a.mp4", "1"), ("b.mp4", "0")]
    with pytest.raises(UserError, match=r"record 1: .*multi-label"):
        read_layout(write_files(tmp_path, {"train.json": text.replace("[1]", "[1, 2]")}))
