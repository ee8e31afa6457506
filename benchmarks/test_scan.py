"""A second `fastvar scan`, from the start of the interpreter to the last line of JSON."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest

from fastvar.structures.fingerprints import encode_records
from fastvar.video import index_cache
from tests.fingerprints import create_random_fingerprints
from tests.videos import write_video

CLASSES = 100
# Prints the child's peak RSS in KiB. getrusage's figure would start at the parent's.
SCAN = """
import atexit, re, sys
from fastvar.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr))
main()
"""


def write_indexed_videos(root, count):
    """Class directories like UCF101's. One video is really indexed; the others get its record, to save minutes."""
    template_path = write_video(root / ".model.avi", 2, size=(16, 16))
    record, content = index_cache.index_videos([template_path])[template_path], template_path.read_bytes()
    records, rows = {}, ["path,label"]
    fingerprints = create_random_fingerprints(count)
    for number in range(count):
        clip_index, label = divmod(number, CLASSES)
        name = f"class{label}/v_class{label}_g{clip_index // 5:02}_c{clip_index % 5:02}.avi"
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content)
        records[index_cache.get_file_cache_key(root / name)] = index_cache._IndexResult(
            replace(record, digest=f"{number:032x}", fingerprint=encode_records(fingerprints[number]))
        )
        rows.append(f"{name},class{label}")
    index_cache._save_results(records)
    (root / ".table.csv").write_text("\n".join(rows))


@pytest.fixture(scope="module", params=[13_000, pytest.param(130_000, marks=pytest.mark.slow)])
def videos(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("scan")
    write_indexed_videos(root, request.param)
    return root, request.param


@pytest.mark.parametrize(
    ("layout", "name"), [("class directories", ""), pytest.param("table", ".table.csv", marks=pytest.mark.slow)]
)
def test_second_scan(compare, videos, layout, name):
    root, count = videos
    command = [sys.executable, "-c", SCAN, "scan", root / name, "--json"]
    scan = partial(subprocess.run, command, capture_output=True, check=True)
    first = scan()
    summary = json.loads(first.stdout)
    assert (len(summary["classes"]), len(summary["videos"]), summary["problems"]) == (CLASSES, count, [])
    peak_bytes = {"fastvar": 1024 * int(first.stderr.split()[-1])}
    compare(f"scan, {count:,} videos, {layout}", fastvar=scan, items=(count, "videos"), peak_bytes=peak_bytes, rounds=2)
