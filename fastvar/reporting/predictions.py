"""Incremental output of predictions and timelines as a table, JSON lines, CSV or WebVTT."""

import csv
import html
import io
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from fastvar.inference.live_detector import LiveEvent
from fastvar.inference.recognizer import Prediction
from fastvar.structures.timeline import LOW_CONFIDENCE, Segment
from fastvar.utils.console import escape_text

NO_LABEL = "-"


@dataclass(frozen=True)
class Timeline:
    """The segments of the video `path`."""

    path: str
    segments: list[Segment]


def escape_csv_cell(text: str) -> str:
    """Return `text` escaped, with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    text = escape_text(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_timestamp(seconds: float) -> str:
    """Return `seconds` as HH:MM:SS.mmm."""
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def _format_label(label: str | None, reason: str | None) -> str:
    if label is None:
        return f"({reason})" if reason else NO_LABEL
    return escape_text(label)


def _create_json_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if key != "reason" or value is not None}


class _Writer:
    """Writes results for a model with `classes` to standard output in `output_format`.

    With `has_reasons`, CSV has a last column, `reason`.
    """

    def __init__(self, output_format: str, classes: Sequence[str], has_reasons: bool = False) -> None:
        self.output_format, self.classes, self.is_first = output_format, classes, True
        self.has_reasons = has_reasons
        labels = ["label", *map(escape_text, classes), _format_label(None, LOW_CONFIDENCE if has_reasons else None)]
        self.label_width = max(map(len, labels))

    def write(self, result: Any) -> None:
        """Write and flush one `result`, preceded by the header if it is the first."""
        getattr(self, f"_write_{self.output_format}")(result)
        self.is_first = False
        sys.stdout.flush()

    def _write_json(self, result: Prediction | Timeline | LiveEvent) -> None:
        print(json.dumps(asdict(result, dict_factory=_create_json_object)))

    def _write_row(self, *cells: object, reason: str | None = "reason") -> None:
        cells += (reason,) if self.has_reasons else ()
        csv.writer(sys.stdout).writerow(escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in cells)


class PredictionWriter(_Writer):
    """Writes each `Prediction` in the format "table", "json" or "csv"."""

    def _write_table(self, result: Prediction) -> None:
        if self.is_first:
            print(f"{'label':<{self.label_width}}  probability  video")
        label, path = _format_label(result.label, result.reason), escape_text(str(result.path))
        print(f"{label:<{self.label_width}}  {result.confidence:>11.1%}  {path}")

    def _write_csv(self, result: Prediction) -> None:
        if self.is_first:
            self._write_row("path", "label", "confidence", *(f"p({name})" for name in self.classes))
        self._write_row(
            result.path, result.label, result.confidence, *result.probabilities.values(), reason=result.reason
        )


class TimelineWriter(_Writer):
    """Writes each `Timeline` in the format "table", "json", "csv" or "vtt"."""

    def _write_table(self, result: Timeline) -> None:
        if self.is_first:
            print(f"{'start':<12}  {'end':<12}  {'label':<{self.label_width}}  probability  video")
        for segment in result.segments:
            label = _format_label(segment.label, segment.reason)
            confidence = "" if segment.confidence is None else f"{segment.confidence:.1%}"
            times = f"{format_timestamp(segment.start)}  {format_timestamp(segment.end)}"
            print(f"{times}  {label:<{self.label_width}}  {confidence:>11}  {escape_text(result.path)}")

    def _write_csv(self, result: Timeline) -> None:
        if self.is_first:
            self._write_row("path", "start", "end", "label", "confidence")
        for segment in result.segments:
            self._write_row(
                result.path, segment.start, segment.end, segment.label, segment.confidence, reason=segment.reason
            )

    def _write_vtt(self, result: Timeline) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)  # the format permits no other
        print("WEBVTT")
        for segment in result.segments:
            if segment.label is not None:
                text = html.escape(escape_text(segment.label), quote=False)
                print(f"\n{format_timestamp(segment.start)} --> {format_timestamp(segment.end)}\n{text}")


class EventWriter(_Writer):
    """Writes each `LiveEvent` in the format "table", "json" or "csv"."""

    def _write_table(self, result: LiveEvent) -> None:
        if self.is_first:
            print(f"{'time':<12}  event  {'label':<{self.label_width}}  probability  source")
        label, source = escape_text(result.label), escape_text(str(result.source))
        prefix = f"{format_timestamp(result.time)}  {result.event:<5}"
        print(f"{prefix}  {label:<{self.label_width}}  {result.confidence:>11.1%}  {source}")

    def _write_csv(self, result: LiveEvent) -> None:
        if self.is_first:
            self._write_row(*asdict(result))
        self._write_row(*asdict(result).values())
