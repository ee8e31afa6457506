import pytest

from fastvar import UserError
from fastvar.datasets.layouts import annotations
from fastvar.datasets.layouts.detection import read_layout
from tests.datasets.layouts.files import get_rows, write_files

VALID_TABLE = "path,label,split,group,start,end\nv/é 1.mp4,walk,train,ann,1.5,62\nv/b.mp4,run,val,bo,,\n"


def read_table(root, text):
    return read_layout(write_files(write_files(root, ["v/é 1.mp4", "v/b.mp4"]), {"labels.csv": text}))


@pytest.mark.parametrize(
    "text",
    [
        VALID_TABLE,
        "\ufeff" + VALID_TABLE.replace("\n", "\r\n").replace("/", "\\"),
        VALID_TABLE.replace("\n", "\r"),
        VALID_TABLE.replace(",", "\t"),
        VALID_TABLE.replace(",", " , "),
        VALID_TABLE.replace("é", "e\u0301"),
        "sep=;\n" + VALID_TABLE.replace(",", ";").replace("1.5", "1,5"),
        "Our videos, by label,,\n\n" + VALID_TABLE.replace("\n", ",,\n,,,,,\n"),
        VALID_TABLE + VALID_TABLE.partition("\n")[0],
        ',End (s),Start Time,Class,File Name,Subject,Subset\n0,1:02,0:00:01.500,"walk" ,é 1,Ann,Training\n'
        "1,N/A,,run,b.mp4,Bo,Validation\n",
        "video,action,split,group,start_ms,end_ms\nv/é 1.mp4,walk,train,ann,1500,62000\nv/b.mp4,run,val,bo\n",
    ],
)
def test_csv_dialects_yield_equal_samples(tmp_path, text):
    assert get_rows(read_table(tmp_path, text), tmp_path, "split", "group", "seconds") == [
        ("v/é 1.mp4", "walk", "train", "ann", (1.5, 62)),
        ("v/b.mp4", "run", "val", "bo", None),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_TABLE.replace("walk", "walk|run"), "line 2: .*multi-label"),
        (VALID_TABLE.replace("walk", '"run, sit"'), "line 2: .*multi-label"),
        (VALID_TABLE.replace("group", "label2"), "multi-label"),
        (VALID_TABLE + "v/b.mp4,walk,val", "line 4: .*multi-label"),
        (VALID_TABLE.replace("val", "later"), "line 3: the split is 'later'"),
        (VALID_TABLE.replace("62", "1"), "line 2: the clip ends"),
        (VALID_TABLE.replace("1.5", "n/a"), "line 2: the clip has an end but no start"),
        (VALID_TABLE.replace("62", "soon"), "line 2: 'soon' is not a time"),
        (VALID_TABLE.replace("62", '"1,062"'), "could be 1062 or 1.062"),
        (VALID_TABLE.replace("1.5", "1,5"), "line 2: more cells"),
        (VALID_TABLE.replace("walk", '"walk'), "unclosed quote"),
        (VALID_TABLE.replace("start", "start (min)"), "no known unit"),
        (VALID_TABLE.replace("end", "end_frame"), "different units"),
        (VALID_TABLE.replace("end", "notes"), "both a start and an end"),
        (VALID_TABLE.replace("v/b.mp4", ""), "line 3: names no video"),
        (VALID_TABLE.encode("cp1252"), "line 2: not UTF-8"),
        (VALID_TABLE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_read_layout_rejects_ambiguous_tables(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_table(tmp_path, text)


def test_class_name_may_contain_comma(tmp_path):
    assert (
        read_table(tmp_path, VALID_TABLE.replace("walk", '"lift, then drop"')).samples[0].class_name
        == "lift, then drop"
    )


def test_tables_in_split_directories(tmp_path):
    for split in ("train", "test"):
        write_files(tmp_path / split, {"1.mp4": "", "metadata.csv": f"file_name,label\n1.mp4,{split}ed\n"})
    expected = [("test/1.mp4", "tested", "test"), ("train/1.mp4", "trained", "train")]
    assert get_rows(read_layout(tmp_path), tmp_path, "split") == expected


@pytest.mark.parametrize(
    "tables",
    [
        {"test.csv": "video_name,tag\n1.mp4,a", "train.csv": "video_name,tag\n1.mp4,b"},
        {"all.csv": "path,label,split\n1.mp4,a,test\n1.mp4,b,train"},
        {"all.csv": "path,label\ntest/1.mp4,a\ntrain/1.mp4,b"},
    ],
)
def test_tables_beside_split_directories(tmp_path, tables):
    write_files(write_files(tmp_path, ["train/1.mp4", "test/1.mp4"]), tables)
    assert get_rows(read_layout(tmp_path), tmp_path, "split") == [
        ("test/1.mp4", "a", "test"),
        ("train/1.mp4", "b", "train"),
    ]


@pytest.mark.parametrize("end", ["1,250.5", "1.250,5", "1\u00a0250,5", "20:50.5", "1250.5 s"])
def test_time_formats(tmp_path, end):
    assert read_table(tmp_path, VALID_TABLE.replace("62", f'"{end}"')).samples[0].seconds == (1.5, 1250.5)


def test_read_layout_rejects_multiple_candidate_tables(tmp_path):
    with pytest.raises(UserError, match=r"labels\.csv.*old\.csv"):
        read_table(write_files(tmp_path, {"old.csv": VALID_TABLE}), VALID_TABLE)


def test_table_omitting_most_videos_yields_warning(tmp_path):
    result = read_table(write_files(tmp_path, [f"v/{number}.mp4" for number in range(5)]), VALID_TABLE)
    assert "only 2 of its 7 videos" in result.warnings[0].reason


def test_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(annotations, "MAX_LIST_BYTES", 50)
    with pytest.raises(UserError, match="the limit"):
        read_table(tmp_path, VALID_TABLE)
