"""The files of labeling tools and data set hubs, in the structure that each writes."""

import csv
import io
import json

import pytest

from fastvar import UserError
from tests.datasets.layouts.files import get_rows, read_with_settings, write_files


def read_rows(root, files, *settings, fields=("seconds", "frames")):
    write_files(write_files(root, ["media/r 1.mp4", "media/r2.mp4"]), files)
    annotations = read_with_settings(root, *settings)
    assert not [sample.error_message for sample in annotations.samples if sample.error_message]
    return get_rows(annotations, root / "media", *fields)


def format_csv(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def create_label_studio_export(kind, tasks):
    """Return the export of `tasks`, each a video's URL and the values of one control tag."""
    if kind == "json":
        records = [
            {
                "id": n,
                "annotations": [{"id": n, "result": [{"from_name": "c", "type": "t", "value": v} for v in values]}],
                "data": {"video": url},
            }
            for n, (url, values) in enumerate(tasks)
        ]
        return {"project-1.json": json.dumps(records)}
    records = [
        {
            "annotation_id": n,
            "annotator": 1,
            "c": values[0].get("choices", [values])[0],
            "id": n,
            "lead_time": 2.5,
            "video": url,
        }
        for n, (url, values) in enumerate(tasks)
    ]
    if kind == "json-min":
        return {"project-1.json": json.dumps(records)}
    rows = [
        [json.dumps(value) if isinstance(value, list) else value for value in record.values()] for record in records
    ]
    return {"project-1.csv": format_csv([records[0].keys(), *rows])}


@pytest.mark.parametrize("kind", ["json", "json-min", "csv"])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([{"choices": ["sit"]}], [("sit", None, None)]),
        ([{"start": 1.5, "end": 3, "labels": ["sit"]}], [("sit", (1.5, 3), None)]),
        (
            [
                {"ranges": [{"start": 26, "end": 75}], "timelinelabels": ["sit"]},
                {"ranges": [{"start": 76, "end": 80}], "timelinelabels": ["run"]},
            ],
            [("sit", None, (25, 75)), ("run", None, (75, 80))],
        ),
        (
            [{"sequence": [{"frame": 3, "enabled": True}, {"frame": 9, "enabled": False}], "labels": ["sit"]}],
            [("sit", None, (2, 9))],
        ),
    ],
)
def test_label_studio(tmp_path, kind, values, expected):
    urls = ("/data/upload/1/0a1b2c3d-r_1.mp4", "/data/local-files/?d=mnt/my%20clips/r2.mp4")
    rows = read_rows(tmp_path, create_label_studio_export(kind, [(url, values) for url in urls]))
    assert rows == [(name, *clip) for name in ("r 1.mp4", "r2.mp4") for clip in expected]


def test_label_studio_frames_at_another_rate(tmp_path):
    values = [{"ranges": [{"start": 25, "end": 72}], "timelinelabels": ["sit"]}]
    files = create_label_studio_export("json", [("r2.mp4", values)])
    assert read_rows(tmp_path, files, "data.label_fps=24") == [("r2.mp4", "sit", (1, 3), None)]


def test_label_studio_selects_annotation_and_control(tmp_path):
    def create_annotation(number, label, **flags):
        results = [
            {"from_name": name, "type": "choices", "value": {"choices": [value]}}
            for name, value in (("move", label), ("light", "dim"))
        ]
        return {"id": number, "result": results, **flags}

    tasks = [
        {
            "annotations": [
                create_annotation(1, "old"),
                create_annotation(2, "sit"),
                create_annotation(3, "x", was_cancelled=True),
            ],
            "data": {"video": "s3://bucket/r 1.mp4"},
        },
        {
            "annotations": [create_annotation(4, "run", ground_truth=True), create_annotation(5, "x")],
            "data": {"video": "r2.mp4"},
        },
    ]
    files = {"export.json": json.dumps(tasks)}
    assert read_rows(tmp_path, files, "data.columns.label=move", fields=()) == [("r 1.mp4", "sit"), ("r2.mp4", "run")]
    with pytest.raises(UserError, match=r"data\.columns\.label .* move, light"):
        read_rows(tmp_path, files)
    with pytest.raises(UserError, match="missing or malformed"):
        read_rows(tmp_path, {"export.json": files["export.json"].replace('"data"', '"other"')})


def create_cvat_track(label, shapes, task=""):
    boxes = "".join(
        f'<box frame="{frame}" outside="{int(not pose)}"><attribute name="pose">{pose}</attribute></box>'
        for frame, pose in shapes
    )
    return f'<track label="{label}" {task}>{boxes}</track>'


def create_cvat_export(meta, body):
    return f'<?xml version="1.0"?>\n<annotations><version>1.1</version><meta>{meta}</meta>{body}</annotations>'


def test_cvat_project_numbers_frames_across_tasks(tmp_path):
    tasks = "".join(
        f"<task><id>{number}</id><size>50</size><subset>default</subset><start_frame>0</start_frame>"
        f"<frame_filter>step=2</frame_filter><source>{name}</source></task>"
        for number, name in ((7, "r 1.mp4"), (8, "r2.mp4"))
    )
    tracks = create_cvat_track(
        "cat", [(4, "sit"), (6, "run"), (8, "run"), (10, ""), (20, "sit"), (22, "sit")], 'task_id="7"'
    )
    tracks += create_cvat_track("dog", [(110, "run"), (120, "")], 'task_id="8"')
    files = {"annotations.xml": create_cvat_export(f"<project><tasks>{tasks}</tasks></project>", tracks)}
    expected = [("r 1.mp4", "cat", (4, 10)), ("r 1.mp4", "cat", (20, 24)), ("r2.mp4", "dog", (10, 20))]
    assert read_rows(tmp_path, files, fields=["frames"]) == expected
    expected = [("r 1.mp4", "run", (6, 10)), ("r 1.mp4", "sit", (20, 24)), ("r2.mp4", "run", (10, 20))]
    assert read_rows(tmp_path, files, "data.columns.label=pose", fields=["frames"]) == expected


def test_cvat_tags_of_separate_tasks(tmp_path):
    def create_export(meta, tags):
        return create_cvat_export(
            meta, "".join(f'<image id="{frame}"><tag label="{tag}"/></image>' for frame, tag in tags)
        )

    files = {
        "task_a/annotations.xml": create_export(
            "<task><source>r 1.mp4</source></task>", enumerate(["sit"] * 2 + ["run"] * 3, 5)
        ),
        "task_b/r2.xml": create_export("<job><id>3</id></job>", [(0, "run")]),
    }
    expected = [("r 1.mp4", "sit", (5, 7)), ("r 1.mp4", "run", (7, 10)), ("r2.mp4", "run", None)]
    assert read_rows(tmp_path, files, fields=["frames"]) == expected


BORIS_HEADER = [
    "Observation id",
    "Source",
    "Time offset (s)",
    "Media duration (s)",
    "Subject",
    "Behavior",
    "Behavior type",
]
BORIS_OBSERVATION = ["o", "player #1:C:/lab/r 1.mp4;C:/lab/r2.mp4", "1.0", "20.000;20.000", "No focal subject"]


@pytest.mark.parametrize(
    "rows",
    [
        [
            [*BORIS_HEADER, "Start (s)", "Stop (s)", "Duration (s)", "Media file name", "Image index start"],
            [*BORIS_OBSERVATION, "sit", "STATE", "6.000", "8.000", "2.000", "C:/lab/r 1.mp4", "125"],
            [*BORIS_OBSERVATION, "bark", "POINT", "7.000", "7.000", "NA", "C:/lab/r 1.mp4", "150"],
            [*BORIS_OBSERVATION, "run", "STATE", "20.000", "24.500", "4.500", "C:/lab/r 1.mp4", "475"],
        ],
        [
            [*BORIS_HEADER, "Time", "Media file name"],
            [*BORIS_OBSERVATION, "sit", "START", "6.000", "C:/lab/r 1.mp4"],
            [*BORIS_OBSERVATION, "bark", "POINT", "7.000", "C:/lab/r 1.mp4"],
            [*BORIS_OBSERVATION, "sit", "STOP", "8.000", "C:/lab/r 1.mp4"],
            [*BORIS_OBSERVATION, "run", "START", "20.000", "C:/lab/r 1.mp4"],
            [*BORIS_OBSERVATION, "run", "STOP", "24.500", "C:/lab/r2.mp4"],
        ],
    ],
)
def test_boris_times_count_from_each_video(tmp_path, rows):
    expected = [("r 1.mp4", "sit", (5, 7)), ("r 1.mp4", "run", (19, 20)), ("r2.mp4", "run", (0, 3.5))]
    assert read_rows(tmp_path, {"events.tsv": format_csv(rows, "\t")}, fields=["seconds"]) == expected
    assert "1 point events" in read_with_settings(tmp_path).warnings[0].reason


def test_boris_observations_in_separate_files(tmp_path):
    def create_export(video, subject):
        events = [(1, "mother", "START"), (2, "mother", "STOP"), (3, subject, "START"), (4, subject, "STOP")]
        rows = [[time, f"/lab/{video}", name, "sit", status] for time, name, status in events]
        return format_csv(
            [["Observation id", "o"], [], ["Time", "Media file path", "Subject", "Behavior", "Status"], *rows]
        )

    files = {"test1.csv": create_export("r 1.mp4", "Rex"), "test2.csv": create_export("r2.mp4", "Bo")}
    assert [row[2:] for row in read_rows(tmp_path, files, fields=["group", "split"])] == [
        ("", ""),
        ("rex", ""),
        ("", ""),
        ("bo", ""),
    ]
    with pytest.raises(UserError, match=r"line 6: .*unpaired"):
        read_rows(tmp_path, {"test2.csv": files["test2.csv"].rpartition("\n4,")[0]})


def create_eaf(media, extra_tier=""):
    return f"""<ANNOTATION_DOCUMENT><HEADER TIME_UNITS="milliseconds">
        <MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/x/sound.wav"/><MEDIA_DESCRIPTOR {media}/></HEADER>
        <TIME_ORDER><TIME_SLOT TIME_SLOT_ID="t1" TIME_VALUE="5000"/>
        <TIME_SLOT TIME_SLOT_ID="t2" TIME_VALUE="7000"/></TIME_ORDER>
        <TIER TIER_ID="default"/>
        <TIER TIER_ID="body"><ANNOTATION>
        <ALIGNABLE_ANNOTATION ANNOTATION_ID="a1" TIME_SLOT_REF1="t1" TIME_SLOT_REF2="t2">
        <ANNOTATION_VALUE>sit</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION></ANNOTATION></TIER>{extra_tier}</ANNOTATION_DOCUMENT>"""


def test_elan_annotation_files(tmp_path):
    files = {
        "one.eaf": create_eaf('MEDIA_URL="file:///C:/x/r%201.mp4" RELATIVE_MEDIA_URL="./r%201.mp4"'),
        "two.eaf": create_eaf('MEDIA_URL="file:///C:/x/r2.mp4" TIME_ORIGIN="500"'),
    }
    assert read_rows(tmp_path, files, fields=["seconds"]) == [("r 1.mp4", "sit", (5, 7)), ("r2.mp4", "sit", (5.5, 7.5))]
    tier = """<TIER TIER_ID="speed"><ANNOTATION><REF_ANNOTATION ANNOTATION_ID="a2" ANNOTATION_REF="a1">
        <ANNOTATION_VALUE>slow</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION></TIER>"""
    files = {"one.eaf": create_eaf('MEDIA_URL="r 1.mp4"', tier), "two.eaf": create_eaf('MEDIA_URL="r2.mp4"', tier)}
    assert read_rows(tmp_path, files, "data.columns.label=speed", fields=["seconds"])[0] == ("r 1.mp4", "slow", (5, 7))
    with pytest.raises(UserError, match=r"data\.columns\.label .*'body', 'speed'"):
        read_rows(tmp_path, files)


@pytest.mark.parametrize(
    "files",
    [
        {
            "all.tsv": "Begin Time - ss.msec\tEnd Time - ss.msec\tGesture\tFile\n"
            "5.0\t7.0\tsit\tr 1.mp4\n1.0\t2.5\trun\tr2.mp4"
        },
        {
            "all.txt": "Begin Time - msec\tEnd Time - msec\tDuration - msec\tbody\tFile\tFile Path\n"
            "5000\t7000\t2000\tsit\tr 1.eaf\tC:\\x\\r 1.eaf\n1000\t2500\t1500\trun\tr2.eaf\tC:\\x\\r2.eaf"
        },
        {
            "media/r 1.txt": "body\t\t00:00:05.000\t5.0\t00:00:07.000\t7.0\t00:00:02.000\t2.0\tsit\n",
            "media/r2.txt": '"#file:///C:/x/r2.mp4 -- offset: 0"\n\nbody\tann\t00:00:01.000\t00:00:02.500\trun\n',
        },
    ],
)
def test_elan_exports(tmp_path, files):
    assert read_rows(tmp_path, files, fields=["seconds"]) == [("r 1.mp4", "sit", (5, 7)), ("r2.mp4", "run", (1, 2.5))]


def test_activitynet(tmp_path):
    segments = [{"segment": [1.5, 3], "label": "sit"}, {"segment": [4, 4], "label": "sit"}]
    database = {
        "a": {"subset": "training", "annotations": segments},
        "b": {"subset": "validation", "annotations": [{"segment": [0, 2], "label": "run"}]},
        "c": {"subset": "testing", "annotations": []},
    }
    write_files(tmp_path, {"v_a.mp4": "", "b.mkv": "", "v_c.mp4": "", "anet.json": json.dumps({"database": database})})
    annotations = read_with_settings(tmp_path)
    expected = [("v_a.mp4", "sit", "train", (1.5, 3)), ("b.mkv", "run", "val", (0, 2)), ("v_c.mp4", "", "test", None)]
    assert get_rows(annotations, tmp_path, "split", "seconds") == expected
    assert "empty segment" in annotations.warnings[0].reason


def test_videofolder_shards_are_not_classes(tmp_path):
    records = [{"file_name": f"videos/{n // 2:03}/{n}.mp4", "label": ("sit", "run")[n % 2]} for n in range(4)]
    text = "\n".join(map(json.dumps, records))
    write_files(write_files(tmp_path, [record["file_name"] for record in records]), {"metadata.jsonl": text})
    assert get_rows(read_with_settings(tmp_path), tmp_path) == [tuple(record.values()) for record in records]
    write_files(
        tmp_path, {"metadata.jsonl": text.replace('"label"', '"y"').replace('"sit"', "0").replace('"run"', "1")}
    )
    with pytest.raises(UserError, match=r"data\.columns\.label.*'y'"):
        read_with_settings(tmp_path)


@pytest.mark.parametrize(
    "splits",
    [
        {"data/train-00000": "train", "data/train-00001": "train", "data/validation": "val", "data/eval": "test"},
        {"train/000": "train", "eval/000": "val", "test/000": "test"},
    ],
)
def test_videofolder_splits(tmp_path, splits):
    for directory in splits:
        write_files(tmp_path / directory, {"1.mp4": "", "metadata.jsonl": '{"file_name": "1.mp4", "label": "sit"}'})
    samples = read_with_settings(tmp_path).samples
    assert {str(sample.path.parent.relative_to(tmp_path)): sample.split for sample in samples} == splits


def test_jester(tmp_path):
    lists = {
        "labels": "Swiping Left\nNo gesture\n",
        "train": "1;No gesture\n2;Swiping Left\n",
        "validation": "3;No gesture\n",
        "test": "4\n",
    }
    write_files(tmp_path, {f"jester-v1-{name}.csv": text for name, text in lists.items()})
    write_files(tmp_path, [f"20bn-jester-v1/{clip}/{frame:05}.jpg" for clip in range(1, 5) for frame in (1, 2)])
    for path in (tmp_path, tmp_path / "jester-v1-train.csv"):
        annotations = read_with_settings(path)
        assert annotations.classes == ["Swiping Left", "No gesture"]
        assert sorted(get_rows(annotations, tmp_path / "20bn-jester-v1", "split")) == [
            ("1", "No gesture", "train"),
            ("2", "Swiping Left", "train"),
            ("3", "No gesture", "val"),
            ("4", "", "test"),
        ]
