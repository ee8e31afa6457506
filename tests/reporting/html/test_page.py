import base64
import html
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from fastvar.metrics.label_errors import find_label_errors
from fastvar.models.network import Network
from fastvar.optical_flow.visualization import colorize_flow
from fastvar.reporting import images
from fastvar.reporting.html.page import write_report
from fastvar.runs.model_file import StoredModel
from fastvar.runs.run_directory import RunDirectory
from fastvar.structures.samples import Problem
from tests.tiny_models import CLASSES, create_tiny_stream, write_run
from tests.videos import write_video

MARKUP = '"><img src=x id=injected>'
HOSTILE_CLASSES = [MARKUP, "$歩く_{{ 7 * 7 }}^$"]
MANY_CLASSES = [f"WideMovementNumber{index:03}" for index in range(101)]
COMMON_SECTIONS = {"summary", "curves", "roc", "confusion", "classes", "mistakes", "filters", "time", "settings"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    videos = [write_video(root / f"{MARKUP}{seed}.avi", seed=seed) for seed in range(3)]
    skipped = [Problem(os.fsdecode(b"caf\xe9<i id=injected>.avi"), MARKUP)]
    directories = {
        "mdf": write_run(root / MARKUP, videos, "mdf", HOSTILE_CLASSES, videos_per_class=12, skipped=skipped),
        "htsnet": write_run(root / "htsnet", videos, "htsnet", MANY_CLASSES, seed=1),
    }
    for directory in directories.values():
        write_report([directory], RunDirectory(directory).report)
    return directories


def read_sections(page):
    return dict(re.findall(r'<section id="(\w+)">(.*?)</section>', page.read_text(encoding="utf-8"), re.DOTALL))


def decode_first_image(section):
    return Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', section)[1])))


def test_report_has_model_specific_sections_and_no_external_resources(runs):
    mdf, htsnet = (read_sections(RunDirectory(directory).report) for directory in runs.values())
    assert mdf.keys() == COMMON_SECTIONS | {"flow", "attention", "skipped"} and htsnet.keys() == COMMON_SECTIONS | {
        "flow",
        "streams",
    }
    assert "Top-5" in htsnet["summary"] and "Top-5" not in mdf["summary"]
    assert htsnet["curves"].count("<img") == 4 and htsnet["filters"].count("<img") == 2
    assert decode_first_image(htsnet["mistakes"]).height == 112
    for page in ("".join(mdf.values()), "".join(htsnet.values())):
        assert set(re.findall(r'(?:src|href)="(\w*)', page)) == {"data"} and MARKUP not in page


def test_report_metrics_match_stored_scores(runs):
    directory = RunDirectory(runs["htsnet"])
    page, by_stream = read_sections(directory.report), directory.read_scores()
    scores = by_stream["fused"]
    assert f"<strong>{scores.top1:.1%}</strong>" in page["summary"]
    assert re.findall(r"<td>([\d.]+%)</td>", page["streams"]) == [
        f"{stream_scores.top1:.1%}" for stream_scores in by_stream.values()
    ]
    cells = re.findall(r"<title>(\w+) → (\w+): (\d+) ", page["confusion"])
    rendered_pairs = sorted((true, predicted) for true, predicted, count in cells for _ in range(int(count)))
    assert rendered_pairs == sorted(
        (MANY_CLASSES[i], MANY_CLASSES[j]) for i, j in zip(scores.labels, scores.predictions, strict=True)
    )
    error_confidences = np.sort(scores.probabilities.max(1)[scores.labels != scores.predictions])[::-1][:8]
    assert re.findall(r"([\d.]+%) sure", page["mistakes"]) == [f"{value:.1%}" for value in error_confidences]


def test_report_compares_runs(runs, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_command("report", *runs.values())[:2] == (0, "comparison.html\n")
    page = read_sections(tmp_path / "comparison.html")
    assert "not directly comparable" in page["summary"] and ">rgb.model.name<" in page["summary"]
    assert page["confusion"].count("<svg") == 2 and page["roc"].count(": AUC") == 4


def test_report_tolerates_missing_videos(run_command, tmp_path):
    run = write_run(tmp_path, [tmp_path / "gone.avi"], "mdf")
    assert run_command("report", run)[0] == 0
    page = read_sections(run / "report.html")
    assert page.keys() == COMMON_SECTIONS and "cannot be read from here" in page["mistakes"]


def test_report_supports_any_stream_names_and_backbones_without_conv2d(tmp_path, monkeypatch):
    streams = {
        "motion": create_tiny_stream("flow"),
        "actor": create_tiny_stream("mdf"),
        "scene": create_tiny_stream("mcn"),
    }
    run = RunDirectory(
        write_run(tmp_path, [write_video(tmp_path / "v.avi")], model=StoredModel(list(CLASSES), streams))
    )
    write_report([run.path], run.report)
    page = read_sections(run.report)
    assert re.findall(r'<th scope="row">(\w+)', page["streams"]) == [*streams, "fused"]
    assert re.findall(r'class="filters (\w+)', page["filters"]) == ["gray", "color", "color"]
    assert "actor stream" in page["attention"] and page["attention"].count("<img") == 1
    monkeypatch.setattr(Network, "first_convolution", None)
    write_report([run.path], run.report)
    assert read_sections(run.report).keys() == page.keys() - {"filters"}


def test_report_rejects_invalid_arguments(runs, run_command, tmp_path):
    for arguments, message in (
        ([tmp_path], "not a finished run"),
        ([runs["mdf"], "--out", runs["mdf"] / "summary.json"], "is not a web page"),
    ):
        status, _, err = run_command("report", *arguments)
        assert status == 2 and message in err


def test_image_colors_match_the_captions():
    flow = np.array([[[2, 0, -2, 0, 0]], [[0, 2, 0, -2, 0]]], np.float32)
    expected = [[255, 0, 0], [128, 255, 0], [0, 255, 255], [128, 0, 255], [255, 255, 255]]
    np.testing.assert_allclose(colorize_flow(flow)[0], expected, atol=6)
    weight = np.zeros((64, 3, 7, 7), np.float32)
    weight[0, 0] = 0.01
    filter_image = images.render_filters(weight, bgr=True)
    assert filter_image.shape == (63, 63, 3) and filter_image[0, 0].tolist() == [128, 128, 255]
    overlay = images.overlay_attention(np.full((8, 8, 3), 200, np.uint8), np.array([[0, 1], [0, 0]], np.float32))
    assert overlay[0, -1, 0] == 200 and overlay[-1, 0, 0] < 40


LAYOUT_SCRIPT = """
const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
const boxes = selector => all(selector).map(element => element.getBoundingClientRect());
const matrix = boxes('.matrix')[0], rows = boxes('.matrix .true');
document.body.textContent = JSON.stringify({
  broken: all('img').filter(image => !image.naturalWidth).length,
  injected: all('#injected, script').length,
  names: all('#classes th[scope=row]').map(cell => cell.textContent),
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  font: parseFloat(this.contentWindow.getComputedStyle(all('.matrix .true')[0]).fontSize),
  pitch: Math.min(...rows.slice(1).map((row, index) => row.top - rows[index].top)),
  cut: boxes('.matrix text').filter(box => box.left < matrix.left || box.top < matrix.top).length,
})
"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize(("name", "classes", "width"), [("mdf", HOSTILE_CLASSES, 420), ("htsnet", MANY_CLASSES, 1366)])
def test_report_layout_in_chromium(runs, tmp_path, name, classes, width):
    page, frame = RunDirectory(runs[name]).report.read_text(encoding="utf-8"), tmp_path / "frame.html"
    attributes = f'width={width} onload="{html.escape(LAYOUT_SCRIPT)}" srcdoc="{html.escape(page)}"'
    frame.write_text(f"<!doctype html><meta charset=utf-8><body><iframe {attributes}></iframe>", encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + (" --no-sandbox" if os.geteuid() == 0 else "")
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", frame.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    layout = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert layout["names"] == classes
    assert (layout["broken"], layout["injected"], layout["overflow"], layout["cut"]) == (0, 0, 0, 0)
    assert layout["pitch"] > layout["font"] >= 10


def test_label_errors_are_film_strips_and_a_closed_form_fit_has_no_curves(tmp_path):
    video = write_video(tmp_path / "a.avi")
    run = RunDirectory(write_run(tmp_path / "run", [video], "probe"))
    run.write_metrics([run.read_metrics()[0] | {"lr": None}])
    errors = find_label_errors(run.read_model_scores())
    errors[0] |= {"label": "walk", "suggested_label": MARKUP}
    run.summary.write_text(json.dumps(run.read_summary() | {"suspected_label_errors": errors}))
    write_report([run.path], run.report)
    sections = read_sections(run.report)
    assert "curves" not in sections and "Calibration error" in sections["summary"]
    assert sections["label_errors"].count("<img ") == min(8, len(errors))
    assert decode_first_image(sections["label_errors"]).height == 112
    assert f"<strong>walk</strong>; suggested <strong>{MARKUP}<" in html.unescape(sections["label_errors"])
