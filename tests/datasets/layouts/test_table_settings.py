"""`data.columns.*`, `data.time_unit` and `data.root`, and the tables that need them."""

import json
import random

import pytest

from fastvar import UserError
from tests.datasets.layouts.files import (
    get_rows,
    read_with_settings,
    write_files,
    write_frame_directories,
    write_test_videos,
)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Two recordings of 4 s and 40 frames."""
    return write_test_videos(tmp_path_factory.mktemp("videos"), ["a.mp4", "b.mp4"], frames=40)


@pytest.fixture
def root(tmp_path, videos):
    for video in videos.iterdir():
        (tmp_path / video.name).symlink_to(video)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        (
            "t.csv",
            "Datei;Tätigkeit;Anfang;Ende\na.mp4;sit;1;2,5\nb.mp4;run;0;3",
            "path=Datei label=tätigkeit start=Anfang end=Ende",
        ),
        ("t.csv", "a.mp4,sit,1,2.5\nb.mp4,run,0,3", "path=1 label=2 start=3 end=4"),
        ("t.txt", "a.mp4  sit  1  2.5  -1 -1\nb.mp4  run  0  3  -1 -1", "path=1 label=2 start=3 end=4"),
        ("t.csv", "Datei,Was,Von,Bis\na.mp4,sit,1,2.5\nb.mp4,run,0,3", "path=1 label=2 start=3 end=4"),
        ("t.csv", "file,label,in_ms,out_ms\na.mp4,sit,1000,2500\nb.mp4,run,0,3000", "start=in_ms end=out_ms"),
        ("t.csv", "file,label,start,length\na.mp4,sit,1,1.5\nb.mp4,run,0,3", "duration=length"),
        ("t.csv", "file,label,time\na.mp4,sit,0:01 - 0:02.5\nb.mp4,run,0-3", "start=time end=time"),
        (
            "t.jsonl",
            '{"v":"a.mp4","y":"sit","t":[1,2.5]}\n{"v":"b.mp4","y":"run","t":[0,3]}',
            "path=v label=y start=t end=t",
        ),
    ],
)
def test_settings_describe_any_table(root, name, text, settings):
    write_files(root, {name: text})
    overrides = [f"data.columns.{setting}" for setting in settings.split()]
    for path in (root, root / name):
        rows = get_rows(read_with_settings(path, *overrides), root, "seconds")
        assert rows == [("a.mp4", "sit", (1, 2.5)), ("b.mp4", "run", (0, 3))]
    with pytest.raises(UserError, match=r"data\.columns\."):
        read_with_settings(root / name)


@pytest.mark.parametrize("seed", range(10))
def test_column_order_delimiter_and_unit_do_not_change_the_clips(root, seed):
    generator = random.Random(seed)
    unit, scale = generator.choice([("seconds", 0.1), ("ms", 100), ("frames", 1)])
    clips = [
        (name, first, first + generator.randint(1, 9)) for name in "ab" for first in generator.sample(range(30), 3)
    ]
    fields = generator.sample(["path", "label", "start", "end", "note"], 5)
    rows = [{field: f"my {field}" for field in fields}] + [
        {
            "path": f"{name}.mp4",
            "label": name * 2,
            "start": f"{first * scale:g}",
            "end": f"{stop * scale:g}",
            "note": "x",
        }
        for name, first, stop in clips
    ]
    delimiter = generator.choice(",;\t|")
    write_files(root, {"t.csv": "\r\n".join(delimiter.join(row[field] for field in fields) for row in rows)})
    settings = [f"data.columns.{field}=my {field}" for field in fields if field != "note"]
    samples = read_with_settings(root, *settings, f"data.time_unit={unit}").samples
    assert [(s.path.stem, *(s.frames or (round(10 * time) for time in s.seconds))) for s in samples] == clips


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("action_start,action_end", "1,3"),
        ("Anfang,Ende", "1,3"),
        ("first_frame,last_frame", "3,3"),
        ("t0,t1", "1000,3000"),
        ("inPoint,outPoint", "0:01,0:03"),
        ("segment", '"[1, 3]"'),
        ("start_tc,end_tc", "00:00:01:00,00:00:03:00"),
    ],
)
def test_unknown_time_columns_are_not_ignored(root, header, cells):
    write_files(root, {"t.csv": f"file,label,{header}\na.mp4,sit,{cells}\nb.mp4,run,{cells}"})
    with pytest.raises(UserError, match=rf"data\.columns\.start.*Its columns are 1: 'file'.*'{header.split(',')[0]}'"):
        read_with_settings(root)
    assert [s.seconds for s in read_with_settings(root, "data.columns.start=none").samples] == [None, None]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("height,width", "3,4"),
        ("pulse,weight", "60,75"),
        ("take,frames", "1,40"),
        ("take,year", "1,2024"),
        ("start_date", "2024-01-02"),
    ],
)
def test_other_columns_are_not_taken_for_times(root, header, cells):
    write_files(root, {"t.csv": f"file,label,{header}\na.mp4,sit,{cells}\nb.mp4,run,{cells}"})
    assert get_rows(read_with_settings(root), root, "seconds") == [("a.mp4", "sit", None), ("b.mp4", "run", None)]


@pytest.mark.parametrize(
    ("scale", "unit", "expected"), [(1, "frames", (None, (18, 40))), (100, "ms", ((1.8, 4), None))]
)
def test_times_beyond_the_videos_need_a_unit(root, scale, unit, expected):
    rows = [f"{name},G{first},{first * scale},{stop * scale}" for name in "ab" for first, stop in ((1, 3), (18, 40))]
    write_files(root, {"annotations/list.txt": "\n".join(["video,label,t_start,t_end", *rows])})
    with pytest.raises(UserError, match=f"Set data.time_unit={unit}"):
        read_with_settings(root)
    sample = read_with_settings(root, f"data.time_unit={unit}").samples[1]
    assert (sample.seconds, sample.frames) == expected
    assert read_with_settings(root, "data.time_unit=seconds").samples[1].seconds == (18 * scale, 40 * scale)


@pytest.mark.parametrize(
    "files",
    [
        {"t.csv": "file,kind\nann/1.mp4,sit\nann/2.mp4,run\nbo/3.mp4,sit"},
        {"t.csv": "file,start,end\nann/1.mp4,0,1\nann/2.mp4,0,2\nbo/3.mp4,1,2"},
        {"labels.json": json.dumps([{"file": f"{n}.mp4", "kind": k} for n, k in ((1, "sit"), (2, "run"), (3, "sit"))])},
    ],
)
def test_table_beside_directories_is_not_ignored(tmp_path, files):
    write_files(write_files(tmp_path, ["ann/1.mp4", "ann/2.mp4", "bo/3.mp4"]), files)
    with pytest.raises(UserError, match=r"Set data\.columns\.label .*Its columns are 1: 'file'"):
        read_with_settings(tmp_path)
    assert [s.class_name for s in read_with_settings(tmp_path, "data.columns.label=none").samples] == [
        "ann",
        "ann",
        "bo",
    ]


def test_table_of_other_metadata_leaves_class_directories_in_use(tmp_path):
    write_files(tmp_path, {"a/1.mp4": "", "b/2.mp4": "", "metadata.csv": "file_name,text\na/1.mp4,One\nb/2.mp4,Two"})
    assert get_rows(read_with_settings(tmp_path), tmp_path) == [("a/1.mp4", "a"), ("b/2.mp4", "b")]
    with pytest.raises(UserError, match="there is no such column"):
        read_with_settings(tmp_path / "metadata.csv", "data.columns.label=kind")


def test_seconds_are_checked_at_the_rate_of_frame_directories(tmp_path):
    write_files(write_frame_directories(tmp_path, ["a"], frames=6), {"t.csv": "path,label,start,end\na,sit,1,5"})
    assert read_with_settings(tmp_path, "data.fps=1").samples[0].seconds == (1, 5)


def test_root_selects_the_directory_of_the_videos(tmp_path):
    write_files(tmp_path, {"t.csv": "path,label\n1.mp4,a", "small/1.mp4": "", "large/1.mp4": ""})
    assert "data.root" in read_with_settings(tmp_path).samples[0].error_message
    for path in (tmp_path, tmp_path / "t.csv"):
        assert read_with_settings(path, f"data.root={tmp_path}/large").samples[0].path == tmp_path / "large/1.mp4"
    with pytest.raises(UserError, match="not a directory"):
        read_with_settings(tmp_path, f"data.root={tmp_path}/absent")
    with pytest.raises(UserError, match="found no label file"):
        read_with_settings(tmp_path / "small", f"data.root={tmp_path}/large")
