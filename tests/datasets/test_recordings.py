from fastvar.config.data import DataConfig
from fastvar.datasets.factory import open_dataset, open_test_dataset
from fastvar.datasets.recordings import has_time_ranges, list_recordings
from tests.tiny_runs import write_split_videos
from tests.videos import write_video


def describe_recordings(dataset, samples, background=None):
    return [
        (recording.start, recording.end, [(event.start, event.end, event.label) for event in recording.events])
        for recording in list_recordings(dataset, samples, background)
    ]


def test_a_video_is_divided_between_its_splits(tmp_path):
    write_video(tmp_path / "v.mp4", 80, rate=4)
    rows = ["a,1,2,train", "a,2,3,train", "b,4,5,train", "a,7,8,test", "b,9,10,test", "b,12,14,train", "b,13,15,train"]
    (table := tmp_path / "t.csv").write_text("\n".join(["path,label,start,end,split", *(f"v.mp4,{r}" for r in rows)]))
    dataset = open_dataset(table, DataConfig(holdout=0))
    assert has_time_ranges(dataset.train)
    assert describe_recordings(dataset, dataset.train) == [
        (0, 5, [(1, 3, "a"), (4, 5, "b")]),
        (10, 20, [(12, 15, "b")]),
    ]
    for source in (dataset, open_test_dataset(table, dataset.classes)):
        assert describe_recordings(source, source.test) == [(5, 10, [(7, 8, "a"), (9, 10, "b")])]
    assert describe_recordings(dataset, dataset.test, background="a") == [(5, 10, [(9, 10, "b")])]


def test_frame_ranges_take_the_times_of_their_frames(tmp_path):
    write_video(tmp_path / "v.mkv", 8, rate=4, timestamps=[0, 1, 2, 3, 6, 7, 8, 9])
    (table := tmp_path / "t.csv").write_text("path,label,start_frame,end_frame\nv.mkv,a,4,6")
    dataset = open_test_dataset(table, ["a", "b"])
    assert describe_recordings(dataset, dataset.test)[0][2][0][0] == 1.5


def test_trimmed_clips_are_not_time_ranges(tmp_path):
    assert not has_time_ranges(open_dataset(write_split_videos(tmp_path, 2, 1)).train)
