"""The prediction API: `fastvar.load` and the model that it returns."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastvar.data.batch import DeferredClips
from fastvar.data.multi_stream import plan_video, read_planned_videos
from fastvar.data.samplers import count_views
from fastvar.devices.selection import select_device, select_dtype
from fastvar.inference.event_detector import EventDetector
from fastvar.inference.live_detector import LiveDetector
from fastvar.inference.scoring import compute_stream_outputs, create_test_readers, embed_videos, iterate_test_batches
from fastvar.inference.timeline_model import create_timeline_model
from fastvar.inference.window_scoring import ClipScores, WindowScorer, score_video_windows
from fastvar.metrics.scores import NOVELTY_THRESHOLD, fuse_logits
from fastvar.metrics.tasks import DEFAULT_TASK
from fastvar.recipes.files import FUSED
from fastvar.runs.model_file import StoredModel, load_model
from fastvar.streams.stream import Stream
from fastvar.structures.samples import BACKGROUND, Problem, Sample
from fastvar.structures.timeline import UNFAMILIAR, Segment
from fastvar.utils.console import print_notice, print_notice_once
from fastvar.utils.errors import VideoError
from fastvar.video.factory import VideoInput, open_source, select_time_range
from fastvar.video.source import VideoSource


@dataclass(frozen=True)
class Prediction:
    """The result for one video.

    Attributes:
        path: The path as it was given, or None for frames in memory.
        label: The most probable class, or None for a `reason`.
        probabilities: By class name, in the order of the model's classes.
        reason: "unfamiliar" if the footage is unlike anything in training, and otherwise None.
    """

    path: str | None
    label: str | None
    probabilities: dict[str, float]
    reason: str | None = None

    @property
    def confidence(self) -> float:
        """The probability of the most probable class."""
        return max(self.probabilities.values())


class Recognizer:
    """Runs `stored_model` in `dtype`. Each video gets the scores that `fastvar evaluate` gives it.

    With `abstain`, footage that is unlike anything in training gets no label.
    """

    def __init__(self, stored_model: StoredModel, dtype: torch.dtype = torch.float32, abstain: bool = True) -> None:
        self.stored_model, self.dtype, self.abstain = stored_model, dtype, abstain

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the model's outputs."""
        return list(self.stored_model.classes)

    @property
    def background(self) -> str | None:
        """The name of the background class, if the model has one."""
        return self.stored_model.background

    @property
    def can_abstain(self) -> bool:
        """Whether unfamiliar footage gets no label. It is False for models from before 0.4.0."""
        return self.abstain and any(stream.novelty_detector for stream in self._streams)

    @property
    def directory_fps(self) -> float:
        """The frame rate of frame directories: the `data.fps` of training."""
        return self._streams[0].data.fps

    def predict(
        self, video: VideoInput, *, fps: float | None = None, start: float | None = None, end: float | None = None
    ) -> Prediction:
        """Classify `video`.

        Args:
            video: A file, a directory of frames, uint8 RGB [N, H, W, 3], or an iterable of uint8 RGB [H, W, 3].
            fps: The frame rate of a directory, by default the model's `data.fps`, or of frames in memory. A model with
                a `data.flow_rate` requires it for frames that carry no times; those from `read_frames` do.
            start: The beginning of the range to classify, in seconds from the first frame. It requires times too.
            end: The end of that range, which is excluded. By default the end of `video`.

        Raises:
            UserError: The video cannot be read.
        """
        outputs = self._compute_outputs(self._read_clips(video, fps, self._streams, start, end))
        return self._create_prediction(outputs[0], _get_path(video))

    def predict_many(self, paths: Iterable[str | os.PathLike[str]]) -> Iterator[Prediction | Problem]:
        """Yield one result for each of `paths`, in order, while later videos decode.

        An unreadable video yields a `Problem`.
        """
        names = [os.fspath(path) for path in paths]
        samples, warnings = [Sample(Path(name), fps=self.directory_fps) for name in names], [""] * len(names)

        def record_warning(index: int, source: VideoSource) -> None:
            warnings[index] = source.warning

        for clips, indices, problems in iterate_test_batches(
            self._streams, samples, self.dtype, on_open=record_warning
        ):
            outputs = dict(zip(indices, self._compute_outputs(clips), strict=True)) if indices else {}
            for index in sorted([*indices, *problems]):
                if index in problems:
                    yield Problem(names[index], problems[index].reason)
                    continue
                _print_warning(samples[index].path, warnings[index])
                try:
                    yield self._create_prediction(outputs[index], names[index])
                except VideoError as error:
                    yield Problem(names[index], error.reason)

    def embed(
        self, video: VideoInput, *, fps: float | None = None, start: float | None = None, end: float | None = None
    ) -> Tensor:
        """Return the float32 features [D] of `video` that the heads classify, on the CPU, in the streams' order.

        The parameters are as for `predict`.
        """
        streams = list(self.stored_model.streams.values())
        features = [
            embed_videos(stream.network, clips, count_views(stream.data), self.dtype)
            for stream, clips in zip(streams, self._read_clips(video, fps, streams, start, end), strict=True)
        ]
        return torch.cat(features, 1)[0].cpu()

    def timeline(
        self,
        video: VideoInput,
        window: float | None = None,
        step: float | None = None,
        threshold: float | None = None,
        *,
        fps: float | None = None,
    ) -> list[Segment]:
        """Return labeled segments that partition the duration of `video`.

        Args:
            video: As for `predict`.
            window: The window length in seconds. By default the fitted one, or the training clips' median duration.
            step: The seconds between the starts of windows. By default, at most half of `window`.
            threshold: The minimum probability of a label, from 0 to 1. By default the fitted ones, or 0.5.
            fps: As for `predict`. Every model requires it for frames that carry no times.
        """
        scorer = self.create_window_scorer(window, step, threshold)
        detector, events = EventDetector(scorer.settings), []
        for scores in score_video_windows(scorer, video, fps, self.directory_fps):
            events += detector.add_window(*scores)
        return [event.segment for event in events + detector.flush_events() if event.kind == "end"]

    def create_live_detector(
        self, fps: float, window: float | None = None, step: float | None = None, threshold: float | None = None
    ) -> LiveDetector:
        """Return a detector for frames that arrive one at a time, `fps` a second. See `timeline` for the rest."""
        return LiveDetector(self.create_window_scorer(window, step, threshold), fps)

    def create_window_scorer(
        self, window: float | None = None, step: float | None = None, threshold: float | None = None
    ) -> WindowScorer:
        """Return what scores the windows of `timeline` and of live sources. The arguments are as for `timeline`."""
        stored_model, settings = create_timeline_model(self.stored_model, window, step, threshold)
        model = Recognizer(stored_model, self.dtype, self.abstain)
        if settings.background is None and not stored_model.timeline:
            print_notice_once(
                "This model has no background class, so it also labels footage without any action. "
                f"Raise --threshold, or train with a class called {BACKGROUND!r}."
            )

        def score_clips(stream_clips: Sequence[Tensor]) -> list[ClipScores]:
            predictions = [model._create_prediction(outputs, None) for outputs in model._compute_outputs(stream_clips)]
            return [(list(prediction.probabilities.values()), prediction.reason) for prediction in predictions]

        return WindowScorer(settings, create_test_readers(model._streams, self.dtype), score_clips)

    @property
    def _weights(self) -> dict[str, float]:
        """The fusion weights above 0. No other stream is computed."""
        return {name: weight for name, weight in self.stored_model.weights.items() if weight}

    @property
    def _streams(self) -> list[Stream]:
        return [self.stored_model.streams[name] for name in self._weights]

    def _read_clips(
        self, video: VideoInput, fps: float | None, streams: Sequence[Stream], start: float | None, end: float | None
    ) -> list[Tensor]:
        requires_timing = (start, end) != (None, None) or any(stream.data.depends_on_frame_rate for stream in streams)
        source = open_source(video, fps, directory_fps=self.directory_fps, requires_timing=requires_timing)
        readers = create_test_readers(streams, self.dtype)
        return read_planned_videos(readers, [plan_video(readers, select_time_range(source, start, end))], 1)

    def _compute_outputs(self, stream_clips: Sequence[Tensor | DeferredClips]) -> np.ndarray:
        """Return float32 [videos, streams, classes + 1]; see `compute_outputs`."""
        return compute_stream_outputs(self._streams, stream_clips, self.dtype).cpu().numpy().swapaxes(0, 1)

    def _create_prediction(self, outputs: np.ndarray, path: str | None) -> Prediction:
        fused = fuse_logits(dict(zip(self._weights, outputs[:, :-1], strict=True)), self._weights)
        if not np.isfinite(fused).all():
            raise VideoError(path or "the video", "the model's scores for it are not finite numbers")
        probabilities = DEFAULT_TASK.compute_probabilities(torch.from_numpy(fused).double())
        by_class = dict(zip(self.stored_model.classes, probabilities.tolist(), strict=True))
        if self.abstain and outputs[:, -1].max() > NOVELTY_THRESHOLD:
            return Prediction(path, None, by_class, UNFAMILIAR)
        return Prediction(path, self.stored_model.classes[int(DEFAULT_TASK.select_labels(probabilities))], by_class)


def load(
    run: str | os.PathLike[str],
    device: str | torch.device | None = None,
    *,
    stream: str | None = None,
    amp: bool = False,
    kernels: str = "fused",
    abstain: bool = True,
) -> Recognizer:
    """Load a trained model for prediction.

    Args:
        run: A run directory, or its model.safetensors.
        device: By default, a GPU if there is one.
        stream: The name of the only stream to use. An RGB stream alone needs no optical flow.
        amp: Whether to compute in 16-bit floating point.
        kernels: "fused" for fastvar's kernels, or "reference" for PyTorch's operators.
        abstain: Whether footage that is unlike anything in training gets the label None.
    """
    device = select_device(device)
    stored_model = select_stream(load_model(Path(run), device, kernels), stream)
    return Recognizer(stored_model, select_dtype(device, amp), abstain)


def select_stream(stored_model: StoredModel, name: str | None) -> StoredModel:
    """Return `stored_model`, or with a `name` that stream alone, and print the accuracy that this loses."""
    if name is None:
        return stored_model
    stream_model = stored_model.select_stream(name)
    if name in stored_model.top1 and FUSED in stored_model.top1:
        stream_top1, fused_top1 = stored_model.top1[name], stored_model.top1[FUSED]
        print_notice(
            f"Using the {name} stream alone: its test top-1 was {stream_top1:.1%}, "
            f"against {fused_top1:.1%} for all streams ({100 * (stream_top1 - fused_top1):+.1f} points)."
        )
    return stream_model


def _print_warning(path: str | os.PathLike[str], warning: str) -> None:
    if warning:
        print_notice(f"{path}: {warning}")


def _get_path(video: VideoInput) -> str | None:
    return os.fspath(video) if isinstance(video, str | os.PathLike) else None
