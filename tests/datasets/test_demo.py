import numpy as np

import fastvar
from fastvar.datasets import demo
from fastvar.video.index_cache import index_videos


def test_opposite_classes_contain_the_same_frames():
    for one, other in (("left", "right"), ("up", "down")):
        assert np.array_equal(demo.make_demo_frames(one, 0)[1:], demo.make_demo_frames(other, 0)[:0:-1])


def test_videos_are_distinct_and_move_in_their_class_direction(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTVAR_CACHE", str(tmp_path))
    monkeypatch.setattr(demo, "VIDEOS", {"train": 2, "test": 1})
    indices = index_videos(demo.get_demo_dataset().glob("*/*/*"))
    assert len({index.digest for index in indices.values()}) == 12
    assert {(index.codec, index.decoder, index.frame_count) for index in indices.values()} == {("vp9", "nvdec", 16)}
    shifts = {"left": (0, -4), "right": (0, 4), "up": (-4, 0), "down": (4, 0)}
    for path in indices:
        before, after = fastvar.read_frames(path, [5, 6]).float()
        assert min(shifts, key=lambda name: (before.roll(shifts[name], (0, 1)) - after).abs().sum()) == path.parent.name
