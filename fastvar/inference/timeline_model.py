"""Selects the heads and the settings with which a model produces timelines."""

import math
from dataclasses import replace

from fastvar.runs.model_file import StoredModel
from fastvar.structures.timeline import TimelineSettings, compute_step_seconds
from fastvar.utils.errors import UserError


def create_timeline_model(
    model: StoredModel, window: float | None = None, step: float | None = None, threshold: float | None = None
) -> tuple[StoredModel, TimelineSettings]:
    """Return the model that scores windows, which shares the networks of `model`, and the `EventDetector`'s settings.

    Args:
        model: Without a fitted `timeline`, it scores windows as clips, and they are not smoothed.
        window: Seconds. By default the fitted window, or else the median duration of the training clips.
        step: Seconds between the starts of windows. By default at most half of `window`.
        threshold: The minimum probability of a label. It replaces the fitted thresholds, or else 0.5.
    """
    if model.timeline:
        settings = model.timeline.settings
        window = settings.window_seconds if window is None else window
        default_step = compute_step_seconds(window)
        model = replace(model, classes=list(settings.classes), streams=model.timeline.streams)
    else:
        if (window := model.clip_seconds if window is None else window) is None:
            raise UserError("this model does not record how long its training clips were; give --window SECONDS")
        default_step = window / 2
        has_reasons = any(stream.novelty_detector for stream in model.streams.values())  # 0.3.0 stored none
        settings = TimelineSettings(
            tuple(model.classes), window, default_step, model.background, has_reasons=has_reasons
        )
    step = default_step if step is None else step
    if not 0 < window < math.inf:
        raise UserError(f"--window must be a number of seconds above 0, not {window}")
    if not 0 < step <= window:
        raise UserError(f"--step must be above 0 and at most the window of {window:g} s, not {step}")
    if threshold is not None:
        if not 0 <= threshold <= 1:
            raise UserError(f"--threshold must be a probability from 0 to 1, not {threshold}")
        settings = replace(settings, threshold=threshold, start_thresholds=())
    return model, replace(settings, window_seconds=window, step_seconds=step)
