"""Fits a run's trained streams to the windows of its recordings, and evaluates the resulting timelines."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from fastvar.config.conversion import AUTO
from fastvar.config.training import FusionConfig
from fastvar.datasets.background import find_background_class
from fastvar.datasets.recordings import has_time_ranges, list_recordings
from fastvar.devices.distributed import ProcessGroup
from fastvar.inference.excerpts import Excerpt, plan_excerpts
from fastvar.inference.references import embed_blank_videos
from fastvar.inference.scoring import gather_features
from fastvar.inference.timeline_evaluation import TimelineEvaluation, evaluate_timelines
from fastvar.metrics.calibration import fit_logit_scale
from fastvar.metrics.scores import Scores, fuse_scores
from fastvar.recipes.config import Config
from fastvar.runs.model_file import StoredModel, StoredTimeline
from fastvar.streams.fusion import select_fusion_weights, select_validatable_scores
from fastvar.streams.novelty import fit_novelty_detector
from fastvar.streams.stream import Stream
from fastvar.structures.samples import BACKGROUND, Dataset, Sample
from fastvar.structures.timeline import TimelineSettings, compute_step_seconds
from fastvar.training.ridge import fit_ridge
from fastvar.training.timeline.smoothing import estimate_transitions, fit_decoding
from fastvar.training.timeline.windows import label_windows, sample_excerpts, select_window_seconds
from fastvar.utils.console import print_notice

MAX_TRAINING_WINDOW_COUNT, MIN_CLASS_WINDOW_COUNT = 1024, 48  # the second raises the first for many classes
MAX_TEST_WINDOW_COUNT = 2048
_VALIDATION_FRACTION = 0.25  # of the windows, at most
_NOVELTY_MARGIN = 1.25  # a falsely rejected window divides an event


@dataclass(frozen=True)
class TimelineResult:
    """The fitted `timeline`, its `evaluation` on the test recordings, and the `seconds` that both took."""

    timeline: StoredTimeline
    evaluation: TimelineEvaluation
    seconds: float


def train_timeline(
    streams: Mapping[str, Stream], frozen_names: Sequence[str], config: Config, dataset: Dataset, group: ProcessGroup
) -> TimelineResult | None:
    """Return None unless `dataset` consists of time ranges. Every process of `group` must call this.

    Args:
        streams: The trained streams to use, by name.
        frozen_names: The streams whose features do not depend on the training videos.
        config: Supplies `data.window`, `data.background` and the fusion settings.
        dataset: With its `inputs`.
        group: The processes that share the windows.
    """
    if not config.data.window or not has_time_ranges(dataset.train):
        return None
    start = time.perf_counter()
    if not (plan := group.run_on_main_process(lambda: _plan_training(config, dataset))):
        return None
    settings, excerpts = plan
    samples = list(dict.fromkeys(sample for excerpt in excerpts for sample in excerpt.list_samples()))
    if group.is_main_process:
        print_notice(f"Fitting the timeline to {len(samples)} windows of {settings.window_seconds:g} s.")
    samples, stream_features = gather_features(list(streams.values()), samples, group)
    if len({sample.label for sample in samples}) < 2:
        return None
    features = dict(zip(streams, stream_features, strict=True))
    prior_weights = dict(zip(config.streams, config.fusion.weights or (1.0,), strict=True))
    fusion = replace(config.fusion, weights=tuple(prior_weights[name] or 1.0 for name in streams))
    block_priors = {name: stream.network.block_priors for name, stream in streams.items()}
    head_states, weights, settings = group.run_on_main_process(
        lambda: fit_window_heads(features, block_priors, samples, frozen_names, fusion, settings, excerpts)
    )
    window_streams = {}
    for name, stream in streams.items():
        detector = None
        if stream.novelty_detector:
            blank_features = embed_blank_videos(stream) if len(stream.novelty_detector.blanks) else None
            blocks = len(block_priors[name]), stream.network.content_block
            detector = fit_novelty_detector(features[name], samples, _NOVELTY_MARGIN, blank_features, *blocks)
        window_streams[name] = replace(
            stream.replace_head(head_states[name]),
            weight=weights[name],
            novelty_detector=detector and detector.to(stream.device),
        )
    timeline = StoredTimeline(settings, window_streams)
    model = StoredModel(dataset.classes, dict(streams), timeline=timeline)
    evaluation = evaluate_timelines(model, dataset, group=group, max_window_count=MAX_TEST_WINDOW_COUNT)
    return TimelineResult(timeline, evaluation, time.perf_counter() - start)


def _plan_training(config: Config, dataset: Dataset) -> tuple[TimelineSettings, list[Excerpt]] | None:
    """Return the settings that follow from the annotations, and the labeled windows to train on."""
    background = find_background_class(dataset.classes, config.data.background)
    splits = [list_recordings(dataset, samples, background) for samples in (dataset.train, dataset.val)]
    if not any(recording.events for recording in splits[0]):
        return None
    window = select_window_seconds(splits[0] + splits[1]) if config.data.window == AUTO else config.data.window
    step = compute_step_seconds(window)
    classes = dataset.classes if background else [*dataset.classes, BACKGROUND]
    gap_label = classes.index(background or BACKGROUND)
    training, validation = (
        [label_windows(excerpt, classes, gap_label) for excerpt in plan_excerpts(recordings, window, step)]
        for recordings in splits
    )
    if not training or not plan_excerpts(list_recordings(dataset, dataset.test, background), window, step):
        return None
    label_sequences = [excerpt.labels for excerpt in training + validation]
    if background or any(gap_label in labels for labels in label_sequences):
        background = classes[gap_label]
    else:
        classes = dataset.classes
    transitions = estimate_transitions(label_sequences, len(classes))
    settings = TimelineSettings(tuple(classes), window, step, background, 0.0, (), transitions, step)
    max_count = max(MAX_TRAINING_WINDOW_COUNT, MIN_CLASS_WINDOW_COUNT * len(classes))
    validation = sample_excerpts(
        validation, max(int(_VALIDATION_FRACTION * max_count), max_count - sum(map(len, training)))
    )
    return settings, sample_excerpts(training, max_count - sum(map(len, validation))) + validation


def fit_window_heads(
    features: Mapping[str, Tensor],
    block_priors: Mapping[str, Sequence[float]],
    samples: Sequence[Sample],
    frozen_names: Sequence[str],
    fusion: FusionConfig,
    settings: TimelineSettings,
    excerpts: Sequence[Excerpt],
) -> tuple[dict[str, dict[str, Tensor]], dict[str, float], TimelineSettings]:
    """Return each stream's head state and fusion weight, and `settings` fitted to the out-of-fold scores.

    `features` [N, D] by stream, with the `block_priors` of `fit_ridge`, belong to the N `samples`, the windows of
    `excerpts`. A stream outside `frozen_names` has seen the training recordings, so only its validation scores count.
    Those are few, so the decoding is fitted to the frozen streams if one is in use.
    """
    head_states: dict[str, dict[str, Tensor]] = {}
    scores: dict[str, Scores] = {}
    for name, values in features.items():
        weight, bias, scores[name] = fit_ridge(values, samples, list(settings.classes), block_priors=block_priors[name])
        head_states[name] = {"weight": weight, "bias": bias}
    validation_rows = [row for row, sample in enumerate(samples) if sample.split == "val"]
    validation_scores = {name: stream_scores.select_rows(validation_rows) for name, stream_scores in scores.items()}
    frozen_scores = {name: stream_scores for name, stream_scores in scores.items() if name in frozen_names}
    weights, _ = select_fusion_weights(validation_scores, fusion, frozen_scores)
    if any(weights[name] for name in frozen_scores):
        held_out_scores = fuse_scores(frozen_scores, weights)
        if len(frozen_scores) < len(scores):  # their part of the fused logits is not calibrated
            validatable_scores = select_validatable_scores(held_out_scores)
            held_out_scores.logits *= fit_logit_scale(validatable_scores.logits, validatable_scores.labels)
    else:
        held_out_scores = fuse_scores(validation_scores, weights)
        excerpts = [excerpt for excerpt in excerpts if excerpt.recording.video.split == "val"]
    return head_states, weights, fit_decoding(settings, excerpts, held_out_scores)
