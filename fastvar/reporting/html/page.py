"""The HTML report of one or more runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fastvar.inference.timeline_evaluation import read_timelines
from fastvar.metrics.classification import Roc, compute_confusion_matrix, compute_roc
from fastvar.metrics.scores import Scores
from fastvar.reporting.html.charts import Chart, Line, get_color, render_line_chart
from fastvar.reporting.html.examples import Examples, render_examples
from fastvar.reporting.html.timelines import TimelineReport, render_timelines
from fastvar.runs.model_file import load_model
from fastvar.runs.run_directory import RunDirectory
from fastvar.utils.files import replace_atomically

MAX_CONFUSIONS = 10


@dataclass(frozen=True)
class ConfusionCell:
    """A nonzero cell of the confusion matrix."""

    true_label: int
    predicted_label: int
    count: int
    fraction: float  # of the true class's videos


@dataclass
class RunReport:
    """The template's data for one run."""

    name: str
    summary: dict[str, Any]
    settings: dict[str, Any]  # by dotted key
    epochs: list[dict[str, Any]]
    scores: Scores
    top1: dict[str, float]  # by stream, then fused
    roc: Roc
    cells: list[ConfusionCell]
    examples: Examples
    timelines: TimelineReport | None

    @property
    def confusions(self) -> list[ConfusionCell]:
        """The largest off-diagonal cells, in descending order."""
        errors = (cell for cell in self.cells if cell.true_label != cell.predicted_label)
        return sorted(errors, key=lambda cell: (-cell.count, -cell.fraction))[:MAX_CONFUSIONS]


def write_report(run_paths: Sequence[Path], output_path: Path) -> None:
    """Write one self-contained HTML page that compares the finished runs `run_paths` to `output_path`."""
    directories = [RunDirectory(path) for path in run_paths]
    runs = list(map(_read_run, directories, _get_run_names(directories)))
    page = (
        _create_environment()
        .get_template("page.html")
        .render(
            runs=runs,
            curves=_render_training_charts(runs),
            trade_offs=_render_trade_off_charts(runs),
            rocs=_render_roc_charts(runs),
            differences=_find_differing_settings(runs),
            classes=list(dict.fromkeys(name for run in runs for name in run.scores.classes)),
            same_test_list=len({frozenset(run.scores.samples) for run in runs}) == 1,
        )
    )
    with replace_atomically(output_path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")  # file names may not be UTF-8


def _create_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_percent"] = lambda fraction: "–" if fraction is None else f"{fraction:.1%}"
    environment.filters["format_number"] = lambda value, format_spec: (
        "–" if value is None else format(value, format_spec)
    )
    environment.filters["format_duration"] = _format_duration
    return environment


def _format_duration(seconds: float) -> str:
    unit, name = (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 90 else (1, "s")
    return f"{seconds / unit:.1f} {name}"


def _get_run_names(directories: Sequence[RunDirectory]) -> list[str]:
    """Return the directory names, or the full paths if two names are equal."""
    names = [directory.path.resolve().name for directory in directories]
    return names if len(set(names)) == len(names) else [str(directory.path) for directory in directories]


def _read_run(directory: RunDirectory, name: str) -> RunReport:
    summary, by_stream = directory.read_summary(), directory.read_scores()
    scores = directory.read_model_scores()
    matrix = compute_confusion_matrix(scores)
    fractions = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    return RunReport(
        name=name,
        summary=summary,
        settings=directory.read_config().to_flat(),
        epochs=directory.read_metrics(),
        scores=scores,
        top1={stream: stream_scores.top1 for stream, stream_scores in by_stream.items()},
        roc=compute_roc(scores),
        cells=[ConfusionCell(i, j, int(matrix[i, j]), float(fractions[i, j])) for i, j in np.argwhere(matrix).tolist()],
        examples=render_examples(load_model(directory.path), scores, summary.get("suspected_label_errors", [])),
        timelines=render_timelines(read_timelines(directory.timelines)) if "timeline" in summary else None,
    )


def _find_differing_settings(runs: Sequence[RunReport]) -> list[str]:
    """Return the keys whose values differ among the runs that have them."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({str(run.settings[key]) for run in runs if key in run.settings}) > 1]


def _render_training_charts(runs: Sequence[RunReport]) -> list[Chart]:
    """Return loss and accuracy charts per stream, since the streams' epoch counts differ widely.

    A stream without learning rates was fitted in closed form, and has no curve.
    """
    rows = [row for run in runs for row in run.epochs]
    streams = list(dict.fromkeys(row["stream"] for row in rows if row["epoch"] > 1 or row.get("lr") is not None))
    has_one_stream = len({row["stream"] for row in rows}) == 1
    return [
        render_line_chart(
            title if has_one_stream else f"{title}, {stream} stream",
            list(_get_training_lines(runs, stream, metric)),
            "Epoch",
            label,
            is_percentage=metric == "top1",
        )
        for stream in streams
        for metric, title, label in (("loss", "Loss", "Cross-entropy"), ("top1", "Accuracy", "Top-1"))
    ]


def _get_training_lines(runs: Sequence[RunReport], stream: str, metric: str) -> Iterator[Line]:
    for index, run in enumerate(runs):
        for split, name in (("train", "training"), ("val", "validation")):
            key = f"{split}_{metric}"
            if rows := [row for row in run.epochs if row["stream"] == stream and row[key] is not None]:
                epochs, values = ([row[column] for row in rows] for column in ("epoch", key))
                yield Line(
                    _format_series_name(runs, run, name), epochs, values, get_color(index), dashed=split == "val"
                )


def _render_trade_off_charts(runs: Sequence[RunReport]) -> list[Chart]:
    lines = []
    for index, run in enumerate(runs):
        if run.timelines and run.summary["timeline"]["events"]:
            metrics = run.summary["timeline"]
            for name, points in (
                ("--threshold from 0 to 0.99", metrics["trade_off"]),
                ("◆ fitted thresholds", [metrics]),
            ):
                rates, recalls = ([point[key] for point in points] for key in ("false_alarms_per_hour", "recall"))
                lines.append(
                    Line(
                        _format_series_name(runs, run, name),
                        rates,
                        recalls,
                        get_color(index),
                        marker="." if len(points) > 1 else "D",
                    )
                )
    title = "Recall against false alarms"
    return (
        [render_line_chart(title, lines, "False alarms per hour", "Event recall", is_percentage=True)] if lines else []
    )


def _render_roc_charts(runs: Sequence[RunReport]) -> list[Chart]:
    charts = []
    for average in ("micro", "macro"):
        lines = []
        for index, run in enumerate(runs):
            if curve := getattr(run.roc, average):
                name = _format_series_name(runs, run, f"AUC {curve.auc:.3f}")
                lines.append(Line(name, curve.false_positive_rate, curve.true_positive_rate, get_color(index)))
        if lines:
            lines.append(Line("chance", [0, 1], [0, 1], "#bbbbbb", dashed=True))
            charts.append(
                render_line_chart(f"{average.title()}-averaged ROC", lines, "False positive rate", "True positive rate")
            )
    return charts


def _format_series_name(runs: Sequence[RunReport], run: RunReport, name: str) -> str:
    return name if len(runs) == 1 else f"{run.name}: {name}"
