"""Digests, fingerprints, and the matching of copies, cuts and camera views."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastvar.config.data import DataConfig
from fastvar.datasets.factory import inspect_dataset, open_dataset
from fastvar.datasets.matching import cluster_copies, cluster_views, find_overlaps
from fastvar.structures.fingerprints import CLIP_DTYPE, decode_fingerprints
from fastvar.utils.errors import UserError
from fastvar.video.index_cache import index_videos
from tests.datasets.layouts.files import write_files, write_test_videos
from tests.fingerprints import create_noisy_copies, create_random_fingerprints
from tests.videos import decode_all_frames, make_moving_frames, write_video


def make_scene(camera, action, frame_count=16):
    """Return uint8 [N, 96, 128, 3]: a square on a path that `action` seeds, before the background of `camera`."""
    background = np.random.default_rng(camera).integers(40, 160, (12, 16, 1)).repeat(8, 0).repeat(8, 1)
    frames = np.broadcast_to(background, (frame_count, 96, 128, 3)).astype(np.uint8)
    start, end = np.random.default_rng([camera, action]).uniform(0, (80, 112), (2, 2))
    for frame, (top, left) in zip(frames, np.linspace(start, end, frame_count).astype(int), strict=True):
        frame[top : top + 12, left : left + 12] = 255
    return frames


def resize_frames(frames, size):
    return np.stack([Image.fromarray(frame).resize(size) for frame in frames])


def write_frames(directory, frames, suffix="jpg"):
    directory.mkdir(exist_ok=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / f"img_{number:05}.{suffix}")
    return directory


def read_fingerprints(paths):
    return decode_fingerprints(index.fingerprint for index in index_videos(paths).values())


def get_digest(path):
    return index_videos([path])[path].digest


def test_digest_ignores_the_container_but_not_the_timestamps(tmp_path):
    names_and_rates = (("a.mp4", 25), ("a.mkv", 25), ("slow.mp4", 5))
    first, remuxed, slow = (
        get_digest(write_video(tmp_path / name, rate=rate, codec="ffv1")) for name, rate in names_and_rates
    )
    assert first == remuxed != slow


def test_digest_of_a_directory_changes_with_any_frame(tmp_path):
    frames = make_moving_frames(7)
    digests = {get_digest(write_frames(tmp_path / "frames", frames, "bmp"))}
    for index, frame in enumerate(frames):
        frame[0, 0, 0] ^= 1
        Image.fromarray(frame).save(tmp_path / "frames" / f"img_{index:05}.bmp")
        digests.add(get_digest(tmp_path / "frames"))
    assert len(digests) == 8


@pytest.mark.parametrize("gain", [1, 0.1])
def test_copies_match_and_other_actions_from_the_same_camera_do_not(tmp_path, gain):
    paths = [write_video(tmp_path / f"{n}.mp4", (make_scene(0, n) * gain).astype(np.uint8)) for n in range(12)]
    frames = decode_all_frames(paths[0])
    copies = [
        write_video(tmp_path / "mpeg4.avi", frames),
        write_video(tmp_path / "large.mkv", resize_frames(frames, (200, 112))),
        write_video(tmp_path / "ten_bits.mp4", frames, pix_fmt="yuv420p10le"),
        write_video(tmp_path / "fifty_fps.mp4", frames.repeat(2, 0), rate=50),
        write_frames(tmp_path / "frames", frames),
    ]
    reversed_path = write_video(tmp_path / "reversed.mp4", frames[::-1])
    ids = cluster_copies(read_fingerprints([*paths, reversed_path, *copies])).tolist()
    assert len(set(ids[:13])) == 13 and ids[13:] == [ids[0]] * len(copies)


def test_videos_without_motion_match_by_appearance(tmp_path):
    stills = [make_scene(camera, 0, 1).repeat(8, 0) for camera in (0, 1)]
    paths = [write_video(tmp_path / name, stills[n]) for name, n in (("a.mp4", 0), ("a.avi", 0), ("b.mp4", 1))]
    original, copy, other = cluster_copies(read_fingerprints(paths))
    assert original == copy != other


def test_copies_are_found_among_many_videos():
    videos = create_random_fingerprints(5000)
    ids = cluster_copies(np.concatenate([videos, create_noisy_copies(videos[:500], 0.15)]))
    assert len(set(ids[:5000])) == 5000 and np.array_equal(ids[:500], ids[5000:])


_INTERVALS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(1, 5)), max_size=8)


@given(_INTERVALS, _INTERVALS)
def test_find_overlaps_agrees_with_comparing_all_pairs(first, second):
    videos = create_random_fingerprints(3)
    clips, references = (
        np.array([(videos[video], start / 14, (start + length) / 14) for video, start, length in rows], CLIP_DTYPE)
        for rows in (first, second)
    )
    for (video, start, length), match in zip(first, find_overlaps(clips, references), strict=True):
        expected = [i for i, (v, s, n) in enumerate(second) if v == video and s < start + length and start < s + n]
        assert match in (expected or [-1])


def write_scenes(root, cameras, action_count):
    for camera in cameras:
        for action in range(action_count):
            write_video(root / "ab"[action % 2] / f"{camera}_{action}.avi", make_scene(camera, action, 6))
    return root


def get_sides(dataset, get_key):
    return ({get_key(sample.path) for sample in part} for part in (dataset.train + dataset.val, dataset.test))


def test_drawn_split_keeps_a_camera_view_on_one_side(tmp_path):
    root = write_scenes(tmp_path, range(6), 4)
    assert len(set(cluster_views(read_fingerprints(root.glob("*/*"))))) == 6
    for split in range(1, 5):
        dataset = open_dataset(root, split=split)
        training_cameras, test_cameras = get_sides(dataset, lambda path: path.name[0])
        assert test_cameras and not training_cameras & test_cameras and not dataset.warnings


def test_one_camera_is_split_by_video_with_a_warning(tmp_path):
    dataset = open_dataset(write_scenes(tmp_path, [0], 10))
    assert (len(dataset.test), dataset.leaked) == (2, []) and "same cameras only" in dataset.description
    assert "2 of 2 test clips share a camera view" in dataset.warnings[0].reason


def test_one_recording_is_split_by_time(tmp_path):
    write_test_videos(tmp_path, ["day.mp4"], frames=100)
    rows = "".join(f"day.mp4,{'ab'[second % 2]},{second},{second + 1}\n" for second in range(10))
    dataset = open_dataset(write_files(tmp_path, {"labels.csv": f"path,label,start,end\n{rows}"}))
    assert [sample.seconds for sample in dataset.test] == [(8, 9), (9, 10)] and len(dataset.val) == 2
    assert "later parts of the same" in dataset.description


def test_reencoded_twins_stay_on_one_side(tmp_path):
    for seed in range(10):
        path = write_video(tmp_path / "ab"[seed % 2] / f"{seed}.mp4", seed=seed)
        write_video(path.with_suffix(".avi"), decode_all_frames(path))
    for split in range(1, 5):
        training_stems, test_stems = get_sides(open_dataset(tmp_path, split=split), lambda path: path.stem)
        assert len(test_stems) == 2 and not training_stems & test_stems


def test_cuts_of_a_reencoded_recording_leak_only_where_they_overlap(tmp_path):
    write_video(tmp_path / "copy.avi", decode_all_frames(write_video(tmp_path / "day.mp4", 100)))
    rows = "day.mp4,a,0,1,train\nday.mp4,b,1,2,train\ncopy.avi,b,1.5,2.5,test\ncopy.avi,a,2,3,test\n"
    dataset = open_dataset(write_files(tmp_path, {"labels.csv": f"path,label,start,end,split\n{rows}"}))
    assert [sample.seconds for sample in dataset.test] == [(2, 3)]
    assert ["from 1.5 to 2.5 s" in problem.reason for problem in dataset.leaked] == [True]


def test_test_list_of_only_copies_is_rejected(tmp_path):
    shutil.copytree(write_test_videos(tmp_path / "train", ["a/1.mp4", "b/1.mp4"]), tmp_path / "test")
    with pytest.raises(UserError, match="training sees all 2 test videos"):
        open_dataset(tmp_path)


def test_group_pattern_keeps_sessions_on_one_side(tmp_path):
    write_test_videos(tmp_path, [f"{c}/Session_{n:03}_{c}_{i}.mp4" for c in "AB" for n in range(5) for i in range(2)])
    dataset = open_dataset(tmp_path, DataConfig(group_pattern=r"Session_(\d+)"))
    training_sessions, test_sessions = get_sides(dataset, lambda path: path.name[:11])
    assert (len(training_sessions), len(test_sessions)) == (4, 1)
    for pattern, message in (("Day", "matches none"), ("(", "valid regular expression")):
        with pytest.raises(UserError, match=message):
            open_dataset(tmp_path, DataConfig(group_pattern=pattern))


def test_subject_directories_are_groups_as_in_a_table(tmp_path):
    names = [f"{split}/{label}/{name}/1.mp4" for split in ("train", "test") for label in "ab" for name in ("ann", "bo")]
    warnings = inspect_dataset(write_test_videos(tmp_path / "given", names), DataConfig(holdout=0)).warnings
    assert ["4 val or test clips" in problem.reason for problem in warnings] == [True]
    names = [f"{directory}/{n}.mp4" for directory in ("a/ann", "b/bo") for n in range(5)]
    assert "split by video; too few groups" in open_dataset(write_test_videos(tmp_path / "drawn", names)).description
