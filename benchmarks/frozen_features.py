"""The accuracy that fine-tuning has to beat: logistic regression on a frozen backbone's averaged features.

    python -m benchmarks.frozen_features UCF101 --config mcn model.backbone=resnet18

The frames, the resolution and the lists are those of the config. Every clip is read as in a test, without augmentation.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastvar.data.samplers import count_views
from fastvar.datasets.factory import open_dataset
from fastvar.experiments.runner import list_default_splits
from fastvar.inference.scoring import create_evaluation_loader, embed_videos
from fastvar.metrics.confidence_intervals import estimate_top1
from fastvar.metrics.scores import Scores
from fastvar.models.registry import get_model_spec
from fastvar.recipes.config import load_config
from fastvar.runs.model_file import build_stream


def score_frozen_features(data, config, splits, scored_split):
    stream_config = next(iter(config.streams.values()))
    # For MDF too, the network is only the backbone and a mean over frames.
    options = {
        "backbone": stream_config.model.backbone,
        "pretrained": stream_config.model.pretrained,
        "width": stream_config.model.width,
    }
    model = (
        stream_config.model
        if stream_config.data.is_flow
        else get_model_spec("mcn").create_options(use_3d=False, **options)
    )
    stream = build_stream(model, stream_config.data, 2)
    stream.network.eval()
    datasets = [open_dataset(data, stream_config.data, split) for split in splits]
    samples = list(dict.fromkeys(s for dataset in datasets for s in (*dataset.train, *getattr(dataset, scored_split))))
    features = {}
    for batch in create_evaluation_loader(stream, samples).iterate_epoch(0):
        rows = embed_videos(stream.network, batch.clips, count_views(stream.data), torch.float32).numpy()
        features |= {samples[index]: row for index, row in zip(batch.indices, rows, strict=True)}
    for dataset in datasets:
        train, test = dataset.train, getattr(dataset, scored_split)
        classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        classifier.fit(np.stack([features[s] for s in train]), [s.label for s in train])
        yield Scores(dataset.classes, test, classifier.predict_log_proba(np.stack([features[s] for s in test])))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config", default="mcn")
    parser.add_argument("--score", choices=("test", "val"), default="test")
    args = parser.parse_intermixed_args(argv)
    config = load_config(args.config, args.overrides)
    runs = list(score_frozen_features(args.data, config, list_default_splits(args.data), args.score))
    top1 = estimate_top1(runs)
    by_split = ", ".join(f"{run.top1:.1%}" for run in runs)
    print(f"top-1 {top1.value:.1%} (95% interval {top1.interval[0]:.1%} to {top1.interval[1]:.1%}); splits: {by_split}")


if __name__ == "__main__":
    main()
