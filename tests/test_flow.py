import errno
import io
import json
import os
import resource
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import fastvar
from fastvar.denseflow import extraction, worker_processes, writer
from fastvar.ops.tvl1.frames import quantize_flow, resize_frame
from fastvar.optical_flow import batch_solver
from tests.flows import expand_to_rgb, make_translating_frames
from tests.videos import decode_all_frames, write_video


@pytest.fixture
def run_flow(run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: run_command("flow", *arguments, "--out", "out", "--device", "cpu")


@pytest.fixture
def output_root(tmp_path):
    return tmp_path / "out"


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def read_jpeg_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.jpg")}


def read_pixels(path):
    with Image.open(path) as image:
        return np.array(image)


def write_frames(directory, frames):
    directory.mkdir(parents=True)
    for number, frame in enumerate(expand_to_rgb(frames).numpy(), 1):
        Image.fromarray(frame).save(directory / f"img_{number}.png")
    return directory


def test_flow_writes_denseflow_files_across_chunks(run_flow, output_root, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_PIXELS", 3 * 40 * 30)
    path = write_video(tmp_path / "my clip.v2.avi", 12)
    status, output, _ = run_flow(path, "-b=20", "-nw=40", "-a=tvl1", "-s=1")
    assert (status, output.split(" written")[0]) == (0, "11 fields of 1 videos")
    assert list_names(output_root) == [".done", "my clip.v2"]
    assert list_names(output_root / "my clip.v2") == [
        f"flow_{axis}_{index:05d}.jpg" for axis in "xy" for index in range(11)
    ]
    gray = np.stack([resize_frame(frame, (40, 30), to_gray=True) for frame in decode_all_frames(path)])
    for index, field in enumerate(quantize_flow(fastvar.tvl1(torch.from_numpy(gray)), 20).numpy()):
        for axis, plane in zip("xy", field, strict=True):
            Image.fromarray(plane).save(expected := io.BytesIO(), "JPEG", quality=95)
            assert np.array_equal(
                read_pixels(output_root / f"my clip.v2/flow_{axis}_{index:05d}.jpg"), read_pixels(expected)
            )


@pytest.mark.parametrize(
    ("step", "prefix", "numbers"),
    [(1, "flow_x_", [0, 1, 2]), (2, "flow_x_p2_", [0, 1]), (-1, "flow_x_m1_", [1, 2, 3]), (-2, "flow_x_m2_", [2, 3])],
)
def test_step_sets_file_names_and_motion(run_flow, output_root, tmp_path, step, prefix, numbers):
    assert run_flow(write_frames(tmp_path / "v", make_translating_frames(4, 40, 50)), f"-s={step}", "-if")[0] == 0
    files = sorted(output_root.glob("v/flow_x*"))
    assert [file.name for file in files] == [f"{prefix}{number:05d}.jpg" for number in numbers]
    assert [np.median(read_pixels(file)) for file in files] == pytest.approx(
        [127.5 + step * 255 / 64] * len(files), abs=0.6
    )


def test_step_0_writes_rgb_frames_that_flow_accepts(run_flow, output_root, tmp_path):
    path = write_video(tmp_path / "v.avi", 3)
    assert run_flow(path, "-s=0")[0] == 0
    assert abs(read_pixels(output_root / "v/img_00002.jpg").astype(int) - decode_all_frames(path)[2]).mean() < 3
    frames = read_jpeg_files(output_root)
    status, _, errors = run_flow(output_root / "v", "-s=0", "-f")
    assert status == 2 and "would be overwritten" in errors
    assert run_flow(output_root / "v")[0] == 0
    assert len(read_jpeg_files(output_root)) == 7 and frames.items() <= read_jpeg_files(output_root).items()


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        (["-nh=24"], (24, 32)),
        (["-nw=7", "-nh=9"], (9, 7)),
        (["-ns=25"], (25, 33)),
        (["-ns=99"], (48, 64)),
        (["-nw=1"], (1, 1)),
    ],
)
def test_resize_options_set_the_image_size(run_flow, output_root, tmp_path, options, shape):
    assert run_flow(write_video(tmp_path / "v.avi", 2), *options)[0] == 0
    assert read_pixels(output_root / "v/flow_y_00000.jpg").shape == shape


def test_flow_continues_after_short_corrupt_and_missing_videos(run_flow, output_root, tmp_path):
    for count in (1, 2):
        write_video(tmp_path / f"data/é {count}.avi", count)
    (tmp_path / "data/empty.avi").touch()
    list_path = tmp_path / "data/list.TXT"
    list_path.write_text('empty.avi\r\né 1.avi \r\n\r\ngone.avi\r\n"data/é 2.avi"\r\né 2.avi', encoding="utf-8-sig")
    status, output, errors = run_flow(list_path)
    assert status == 1 and "2 failed" in output
    assert "empty.avi" in errors and "gone.avi" in errors and "é 1.avi: has no flow" in errors
    assert list_names(output_root) == [".done", "é 2"]
    assert list_names(output_root / "é 2") == ["flow_x_00000.jpg", "flow_y_00000.jpg"]


def test_rerun_extracts_only_changed_videos(run_flow, output_root, tmp_path):
    for name in "ab":
        write_video(tmp_path / f"{name}.avi", 4)
    assert "6 fields" in run_flow(".")[1]
    assert "2 done before" in run_flow(".")[1]
    (output_root / "a/flow_y_00001.jpg").unlink()
    assert "3 fields of 1 videos" in run_flow(".")[1]
    write_video(tmp_path / "b.avi", 2)
    assert "1 fields of 1 videos" in run_flow(".")[1]
    assert len(list_names(output_root / "a")) == 6 and len(list_names(output_root / "b")) == 2
    assert "0 done before" in run_flow(".", "-f")[1]
    assert "0 done before" in run_flow(".", "-b=20")[1]


def test_videos_with_equal_names_do_not_overwrite_each_other(run_flow, output_root, tmp_path):
    first, second = (write_video(tmp_path / f"data/{label}/v.avi", 2, seed=ord(label)) for label in "ab")
    status, _, errors = run_flow("data")
    assert status == 2 and "-cf" in errors and not output_root.exists()
    run_flow(first)
    before = read_jpeg_files(output_root)
    status, _, errors = run_flow(second)
    assert status == 2 and "belongs to" in errors and read_jpeg_files(output_root) == before
    assert run_flow("data", "-cf")[0] == 0
    assert read_jpeg_files(output_root / "a") == before != read_jpeg_files(output_root / "b")


def test_foreign_files_are_replaced_only_with_force(run_flow, output_root, tmp_path):
    (output_root / "v").mkdir(parents=True)
    for name in ("flow_x_00007.jpg", "notes.txt"):
        (output_root / "v" / name).write_text("theirs")
    path = write_video(tmp_path / "v.avi", 2)
    assert run_flow(path)[0] == 2 and list_names(output_root / "v") == ["flow_x_00007.jpg", "notes.txt"]
    assert run_flow(path, "-f")[0] == 0 and list_names(output_root / "v") == [
        "flow_x_00000.jpg",
        "flow_y_00000.jpg",
        "notes.txt",
    ]


def test_full_disk_keeps_old_files_and_continues(run_flow, output_root, tmp_path, monkeypatch):
    long_video, short_video = write_video(tmp_path / "long.avi", 6), write_video(tmp_path / "short.avi", 2)
    run_flow(long_video)
    before, write = read_jpeg_files(output_root / "long"), writer.write_image
    with monkeypatch.context() as patch:
        patch.setattr(
            writer,
            "write_image",
            lambda path, *rest: raise_os_error(errno.ENOSPC) if "00003" in path.name else write(path, *rest),
        )
        status, _, errors = run_flow(long_video, short_video, "-b=5")
    assert status == 1 and "No space left" in errors
    assert read_jpeg_files(output_root / "long") == before and list_names(output_root) == [".done", "long", "short"]
    assert "5 fields of 1 videos" in run_flow(long_video, short_video, "-b=5")[1]


def test_write_image_raises_on_a_short_write(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    image = make_translating_frames(1, 200, 200)[0].numpy()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            writer.write_image(tmp_path / "a.jpg", image)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def raise_os_error(number):
    raise OSError(number, os.strerror(number))


def test_ranks_extract_disjoint_shards(run_flow, output_root, tmp_path, monkeypatch):
    for name in "abc":
        write_video(tmp_path / f"data/{name}.avi", 2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, expected_names in (("1", ["b"]), ("0", ["a", "b", "c"])):
        monkeypatch.setenv("RANK", rank)
        assert "0 done before" in run_flow("data")[1]
        assert list_names(output_root)[1:] == expected_names


def test_preview_encodes_direction_as_hue(run_flow, tmp_path):
    frames = make_translating_frames(3, 33, 47, (3, 0))[[0, 1, 0]]
    assert run_flow(write_frames(tmp_path / "v", frames), "--preview", "previews", "-b=3")[0] == 0
    right, left = np.median(decode_all_frames(tmp_path / "previews/v.flow+1.mp4"), axis=(1, 2))
    assert right == pytest.approx([255, 0, 0], abs=25) and left == pytest.approx([0, 255, 255], abs=25)


def test_memory_does_not_grow_with_length(run_flow, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_PIXELS", 1)
    monkeypatch.setattr(extraction, "get_cpu_count", lambda: 2)
    monkeypatch.setattr(batch_solver, "solve_tvl1", lambda first, _: torch.zeros(len(first), 2, *first.shape[1:]))
    run_flow(write_video(tmp_path / "warm.avi", 2))
    path = write_video(tmp_path / "v.avi", 200, size=(32, 32))
    tracemalloc.start()
    try:
        assert "199 fields" in run_flow(path, "-nw=400")[1]
        assert tracemalloc.get_traced_memory()[1] < 40 * 400 * 400
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.avi"], "gone.avi: no such file"),
        (["."], "contains no videos"),
        ([".", "-b=0"], "--bound"),
        ([".", "-b=nan"], "--bound"),
        ([".", "-nw=-3"], "-nw"),
        ([".", "-nw=3", "-ns=3"], "-ns"),
        ([".", "-a=farn"], "tvl1"),
        ([".", "-s=0", "--preview", "previews"], "--preview"),
    ],
)
def test_flow_reports_invalid_arguments(run_flow, arguments, message):
    status, _, errors = run_flow(*arguments)
    assert status == 2 and message in errors


def test_flow_rejects_a_newer_record_version(run_flow, output_root, tmp_path):
    path = write_video(tmp_path / "v.avi", 2)
    run_flow(path)
    (output_root / ".done/step1/v").write_text(json.dumps({"version": 2}))
    assert "newer fastvar" in run_flow(path)[2]


def test_worker_processes_match_threads_and_survive_failures(run_flow, output_root, tmp_path, monkeypatch):
    for name in "abc":
        write_video(tmp_path / f"data/{name}.avi", 5, seed=ord(name))
    (tmp_path / "data/broken.avi").touch()
    run_flow("data")
    expected = read_jpeg_files(output_root)
    output_root.rename(tmp_path / "first")
    monkeypatch.setattr(extraction, "get_worker_process_count", lambda *_: 1)
    run_job = worker_processes.WorkerProcess.run_job

    def kill_worker_on_b(worker, job, report_progress):
        if job.source.stem == "b":
            worker.process.kill()
        return run_job(worker, job, report_progress)

    with monkeypatch.context() as patch:
        patch.setattr(worker_processes.WorkerProcess, "run_job", kill_worker_on_b)
        status, _, errors = run_flow("data")
    assert status == 1 and "status -9" in errors and "broken.avi" in errors
    assert "2 done before" in run_flow("data")[1]
    assert read_jpeg_files(output_root) == expected

    monkeypatch.setattr(batch_solver, "solve_tvl1", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_flow("data", "-f")
    assert read_jpeg_files(output_root) == expected and list_names(output_root) == [".done", "a", "b", "c"]


def test_preview_never_replaces_an_input(tmp_path, run_command):
    inputs = [write_video(tmp_path / name, 3) for name in ("a.mp4", "a.flow+1.mp4")]
    content = inputs[1].read_bytes()
    status, _, err = run_command("flow", *inputs, "--out", tmp_path / "flow", "--preview", tmp_path)
    assert status == 2 and "would replace the input" in err and inputs[1].read_bytes() == content


def test_flow_accepts_the_options_that_mmaction2_passes(run_flow, output_root, tmp_path):
    write_frames(tmp_path / "clip", make_translating_frames(3, 48, 64))
    assert run_flow(tmp_path / "clip", "-a=tvl1", "-b=20", "-s=1", "--nw=32", "--nh=0", "--ns=0", "-v", "--if")[0] == 0
    assert read_pixels(output_root / "clip/flow_x_00001.jpg").shape == (24, 32)


def test_flow_continues_a_job_that_denseflow_began(run_flow, output_root, tmp_path):
    videos = [write_video(tmp_path / f"{name}.avi", 3) for name in ("done", "new")]
    (output_root / ".done").mkdir(parents=True)
    (output_root / ".done/done").touch()
    (output_root / "done").mkdir()
    for name in (f"flow_{axis}_{index:05}.jpg" for axis in "xy" for index in range(2)):
        Image.new("L", (8, 8)).save(output_root / "done" / name)
    original_files = read_jpeg_files(output_root / "done")
    status, out, _ = run_flow(*videos)
    assert (status, "1 done before, 0 failed" in out, len(list_names(output_root / "new"))) == (0, True, 4)
    assert read_jpeg_files(output_root / "done") == original_files
    assert "0 done before" in run_flow(videos[0], "-s=2")[1]
    assert "0 done before" in run_flow(videos[0], "-f")[1]
