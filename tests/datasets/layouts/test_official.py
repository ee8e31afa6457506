"""UCF101, HMDB51, Kinetics and Something-Something, as downloaded."""

import json
import shutil
from collections import Counter

import pytest

from fastvar import UserError
from fastvar.datasets.groups import parse_source_name
from fastvar.datasets.layouts.detection import read_layout
from tests.datasets.layouts.files import get_rows, write_files, write_test_videos

UCF_LISTS = "UCF101TrainTestSplits-RecognitionTask/ucfTrainTestlist"


@pytest.fixture
def ucf_root(tmp_path):
    write_files(tmp_path / "UCF-101", ["Zip/v_Zip_g01_c01.avi", "Zip/v_Zip_g02_c01.avi", "Arc/v_ARC_g01_c01.avi"])
    lists = {
        "classInd.txt": "1 Zip\r\n2 Arc\r\n",
        "trainlist01.txt": "Zip/v_Zip_g01_c01.avi 1\r\nArc/v_ARC_g01_c01.avi 2\r\n",
        "testlist01.txt": "Zip/v_Zip_g02_c01.avi\r\n",
        "trainlist02.txt": "Zip/v_Zip_g02_c01.avi 1\r\n",
        "testlist02.txt": "Zip/v_Zip_g01_c01.avi\r\n",
    }
    write_files(tmp_path / UCF_LISTS, lists)
    return tmp_path


@pytest.mark.parametrize("dataset_path", ["", "UCF-101", UCF_LISTS, f"{UCF_LISTS}/trainlist01.txt"])
def test_ucf101_is_detected_from_videos_or_lists(ucf_root, dataset_path):
    annotations = read_layout(ucf_root / dataset_path)
    assert annotations.classes == ["Zip", "Arc"]
    assert get_rows(annotations, ucf_root / "UCF-101", "split") == [
        ("Zip/v_Zip_g01_c01.avi", "Zip", "train"),
        ("Arc/v_ARC_g01_c01.avi", "Arc", "train"),
        ("Zip/v_Zip_g02_c01.avi", "Zip", "test"),
    ]


def test_ucf101_split_numbers(ucf_root):
    assert read_layout(ucf_root, 2).samples[0].path.name == "v_Zip_g02_c01.avi"
    with pytest.raises(UserError, match=r"--split 3.*trainlist03"):
        read_layout(ucf_root, 3)


@pytest.mark.parametrize(("label", "message"), [(0, "outside"), (3, "outside"), (2, "is in Zip")])
def test_ucf101_rejects_inconsistent_label(ucf_root, label, message):
    write_files(ucf_root / UCF_LISTS, {"trainlist01.txt": f"\nZip/v_Zip_g01_c01.avi {label}\n"})
    with pytest.raises(UserError, match=rf"trainlist01.txt, line 2: .*{message}"):
        read_layout(ucf_root)


def test_hmdb51(tmp_path):
    names = [f"#2_[a]&b;(c)!_wave_f_nm_np1_fr_med_{number}.avi" for number in range(3)]
    write_files(tmp_path, [f"hmdb51_org/wave/{name}" for name in names])
    lines = "".join(f"{name} {flag} \n" for name, flag in zip(names, "102", strict=True))
    write_files(tmp_path, {"testTrainMulti_7030_splits/wave_test_split1.txt": lines})
    for dataset_path in (tmp_path, tmp_path / "hmdb51_org"):
        result = get_rows(read_layout(dataset_path), tmp_path / "hmdb51_org/wave", "split")
        assert result == [(names[0], "wave", "train"), (names[2], "wave", "test")]


@pytest.mark.parametrize(
    ("name", "classes", "train", "test"), [("ucf101", 101, 9537, 3783), ("hmdb51", 51, 3570, 1530)]
)
def test_complete_official_lists(real_data, tmp_path, name, classes, train, test):
    shutil.copytree(real_data / "splits" / name, tmp_path / "lists")
    annotations = read_layout(tmp_path)
    assert len(annotations.classes) == classes
    assert Counter(sample.split for sample in annotations.samples) == {"train": train, "test": test}
    assert all(parse_source_name(sample.path.name) for sample in annotations.samples)


def test_kinetics_intervals_apply_only_to_untrimmed_videos(tmp_path):
    write_test_videos(tmp_path, ["val/air drumming/-aaaaaaaaaa_000003_000004.mp4", "val/bbbbbbbbbbb.mp4"], frames=10)
    write_test_videos(tmp_path, ["val/ccccccccccc.mp4"], frames=50)
    table = "label,youtube_id,time_start,time_end,split,is_cc\n" + "".join(
        f"air drumming,{name},3,4,val,0\n" for name in ("-aaaaaaaaaa", "b" * 11, "c" * 11, "d" * 11)
    )
    annotations = read_layout(write_files(tmp_path, {"annotations/kinetics-400_val.csv": table}))
    assert [sample.error_message for sample in annotations.samples] == ["", "", "", "not found"]
    assert [row[1:] for row in get_rows(annotations, tmp_path, "split", "seconds")] == [
        ("air drumming", "val", seconds) for seconds in (None, None, (3, 4))
    ]


@pytest.mark.parametrize("prefix", ["something-something-v2-", "labels/"])
def test_something_something(tmp_path, prefix):
    lists = {
        "labels": {"Pushing something": "1", "Lifting something, then dropping it": "0"},
        "train": [{"id": "1", "label": "pushing a cup", "template": "Pushing [something]"}],
        "validation": [{"id": "2", "label": "lifting a pen", "template": "Lifting [something], then dropping it"}],
        "test": [{"id": "3"}],
    }
    write_files(tmp_path, {f"{prefix}{name}.json": json.dumps(content) for name, content in lists.items()})
    annotations = read_layout(write_files(tmp_path, [f"20bn/{number}.webm" for number in (1, 2, 3)]))
    assert annotations.classes == ["Lifting something, then dropping it", "Pushing something"]
    assert sorted(get_rows(annotations, tmp_path / "20bn", "split")) == [
        ("1.webm", annotations.classes[1], "train"),
        ("2.webm", annotations.classes[0], "val"),
        ("3.webm", "", "test"),
    ]


def test_kinetics_prefers_replacements_and_ignores_links(tmp_path):
    sound, corrupt = (f"{letter * 11}_000003_000013.mp4" for letter in "ab")
    expected = [f"train/{sound}", f"replacement/replacement_for_corrupted_k400/{corrupt}"]
    write_files(tmp_path, [*expected, f"train/{corrupt}", f"val/{sound}"])
    (tmp_path / "videos/train/dive").mkdir(parents=True)
    for name in (sound, corrupt):
        (tmp_path / "videos/train/dive" / name).symlink_to(tmp_path / "train" / name)
    rows = "".join(f"dive,{letter * 11},3,13,train\n" for letter in "ab")
    write_files(tmp_path, {"annotations/train.csv": f"label,youtube_id,time_start,time_end,split\n{rows}"})
    assert get_rows(read_layout(tmp_path), tmp_path) == [(path, "dive") for path in expected]
