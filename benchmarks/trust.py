"""Calibration, rejection of unfamiliar footage and recall of wrong labels, for finished runs on different domains.

    python -m benchmarks.trust runs/ucf10 runs/hockey runs/dark runs/gestures

A run's test videos are its familiar footage, and those of the other runs are foreign. For runs with a frozen stream,
3% of the training labels are changed at random and the heads are fitted again, from cached features.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.blank_videos import write_blank_videos
from fastvar.config.training import FusionConfig
from fastvar.inference.scoring import iterate_features, score_streams
from fastvar.metrics.label_errors import find_label_errors
from fastvar.metrics.scores import fuse_scores
from fastvar.runs.model_file import load_model
from fastvar.runs.run_directory import RunDirectory
from fastvar.streams.fusion import select_fusion_weights
from fastvar.structures.samples import Sample, get_clip_key, parse_sample
from fastvar.training.ridge import fit_ridge

CHANGED_FRACTION, INSPECTED_FRACTION = 0.03, 0.06
COLUMNS = ("Calibration error", "Familiar rejected", "Foreign rejected", "Blank rejected", "Wrong labels found")


def measure_rejection(model, samples):
    """Return the fraction of `samples` that `model` gives no label, or NaN if there are none."""
    streams = {name: stream for name, stream in model.streams.items() if stream.weight and stream.novelty_detector}
    if not (samples and streams):
        return 0.0 if samples else np.nan
    return fuse_scores(score_streams(streams, samples, model.classes), model.weights).is_unfamiliar.mean()


def measure_label_error_recall(stream_features, samples, classes, trial_count):
    """Return the fraction of changed labels among the first suspects.

    `stream_features` has features [N,D] and block priors, by stream name.
    """
    generator, is_found = np.random.default_rng(0), []
    for _ in range(trial_count):
        rows = generator.choice(len(samples), max(1, round(CHANGED_FRACTION * len(samples))), replace=False)
        changed = list(samples)
        for row in rows:
            label = (samples[row].label + int(generator.integers(1, len(classes)))) % len(classes)
            changed[row] = replace(samples[row], label=label)
        scores = {
            name: fit_ridge(features, changed, classes, block_priors=priors)[2]
            for name, (features, priors) in stream_features.items()
        }
        weights, _ = select_fusion_weights(scores, FusionConfig(weights=(1.0,) * len(scores)), scores)
        suspects = {
            get_clip_key(parse_sample(error["path"], -1, "", error["seconds"], error["frames"]))
            for error in find_label_errors(fuse_scores(scores, weights))[: round(INSPECTED_FRACTION * len(samples))]
        }
        is_found += [get_clip_key(samples[row]) in suspects for row in rows]
    return np.mean(is_found)


def read_features(stream, samples):
    features = torch.zeros(len(samples), stream.network.head.in_features)
    for batch in iterate_features([stream], samples):
        features[batch.indices] = batch.features[0]
    return features


def measure_run(run, foreign_samples, blank_samples, trial_count):
    """Return a value from 0 to 1, or NaN, for each of `COLUMNS`."""
    model, summary, dataset = load_model(run.path), run.read_summary(), run.read_dataset()
    samples = dataset.train + dataset.val
    features = {
        name: (read_features(model.streams[name], samples), model.streams[name].network.block_priors)
        for name in run.read_scores("train")
    }
    return [
        summary["calibration_error"],
        summary["unfamiliar"] / summary["videos"],
        measure_rejection(model, foreign_samples),
        measure_rejection(model, blank_samples),
        measure_label_error_recall(features, samples, model.classes, trial_count) if features else np.nan,
    ]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=RunDirectory, nargs="+", metavar="RUN")
    parser.add_argument("--foreign", type=int, default=20, help="test videos taken from each other run")
    parser.add_argument("--trials", type=int, default=10, help="draws of changed labels")
    args = parser.parse_args(argv)
    test_lists = {run: run.read_dataset().test for run in args.runs}
    subsets = {run: test[:: max(1, len(test) // args.foreign)][: args.foreign] for run, test in test_lists.items()}
    rows = {}
    with tempfile.TemporaryDirectory() as directory:
        blank_samples = [Sample(path) for path in write_blank_videos(Path(directory))]
        for run in args.runs:
            foreign_samples = [sample for other, subset in subsets.items() if other is not run for sample in subset]
            rows[run.path.name] = measure_run(run, foreign_samples, blank_samples, args.trials)
    rows["Mean"] = np.mean(list(rows.values()), 0)
    print(f"| Run | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
    for name, values in rows.items():
        print(f"| {name} | {' | '.join('–' if np.isnan(value) else f'{value:.1%}' for value in values)} |")


if __name__ == "__main__":
    main()
