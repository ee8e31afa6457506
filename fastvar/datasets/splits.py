"""Assignment of samples to the train, val and test splits."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from fastvar.config.data import DataConfig
from fastvar.datasets.drawing import draw_test_split
from fastvar.datasets.groups import select_validation_groups
from fastvar.datasets.leaks import exclude_split_leaks, find_duplicates, find_shared_groups
from fastvar.datasets.validation import DatasetScan, create_problem
from fastvar.structures.samples import Dataset, Problem, Sample
from fastvar.utils.errors import UserError


def assign_splits(
    scan: DatasetScan, path: str | Path, config: DataConfig, seed: str, previous: Dataset | None = None
) -> DatasetScan:
    """Return `scan` with each sample's `split` set to the one it is used in, or to "" if it is unused or leaked.

    Args:
        scan: Samples with their annotated splits.
        path: The data set, for messages.
        config: Supplies `partition`, `test_share` and `holdout`.
        seed: Seeds the selection of held-out groups.
        previous: An earlier version of the data set, whose drawn test list is continued.
    """
    scan = filter_unlabeled(scan, path)
    samples = [sample for sample in scan.samples if sample.class_name]
    annotated = _get_annotated_splits(samples) if config.partition == "given" else set()
    is_drawn = annotated <= {"train"}  # a train split alone is equivalent to no split
    annotated_splits = ["" if is_drawn else sample.split for sample in samples]
    warnings, description = [*scan.warnings, *find_duplicates(samples, scan.video_keys)], scan.description
    drawn_splits = ["test"] if is_drawn else []
    if is_drawn:
        samples, unit, limitation = draw_test_split(samples, scan, config, seed, previous)
        description += f"; {config.test_share:.0%} kept for testing, split by {unit}"
        if limitation and any(sample.split == "test" for sample in samples):
            description += f"; {limitation}"
            warnings.append(Problem(str(path), limitation))
    elif annotated == {"train", "val"}:
        # Most benchmarks publish results on `val`, which is unbiased only if no model selection used it.
        samples = [replace(sample, split="test") if sample.split == "val" else sample for sample in samples]
        description += "; val serves as the test list"
    if not config.holdout:
        samples = [replace(sample, split="") if sample.split == "val" else sample for sample in samples]
    elif not any(sample.split == "val" for sample in samples):
        training = ((sample.class_name, sample.group) for sample in samples if sample.split == "train")
        groups = select_validation_groups(training, config.holdout, f"{seed}/val")
        samples = [replace(s, split="val") if s.split == "train" and s.group in groups else s for s in samples]
        drawn_splits.append("val")
    leaks: dict[str, list[Problem]] = {"val": [], "test": []}
    if config.partition != "clips":  # which accepts overlapping cuts
        samples, leaks = exclude_split_leaks(samples, scan.video_keys)
    warnings += leaks["test"] + leaks["val"]
    warnings += find_shared_groups(samples, [split for split in leaks if split not in drawn_splits], path)
    labeled = zip(samples, annotated_splits, strict=True)
    pairs = [next(labeled) if s.class_name else (replace(s, split=""), s.split) for s in scan.samples]
    return replace(
        scan,
        description=description,
        samples=[sample for sample, _ in pairs],
        warnings=warnings + _find_scarce_classes(samples, path),
        annotated_splits=[split for _, split in pairs],
        leaked=leaks["test"],
    )


def filter_unlabeled(scan: DatasetScan, path: str | Path) -> DatasetScan:
    """Return `scan` with the unlabeled samples of labeled splits skipped, and a warning for each unlabeled split."""
    labeled_splits = {sample.split for sample in scan.samples if sample.class_name}
    unlabeled = [sample for sample in scan.samples if not sample.class_name]
    skipped, warnings = list(scan.skipped), list(scan.warnings)
    for split, count in Counter(sample.split for sample in unlabeled).items():
        if labeled_splits and split not in labeled_splits:
            reason = f"{count} {split} videos are unlabelled, so they can be neither trained on nor scored"
            warnings.append(Problem(str(path), " ".join(reason.split())))
    for sample in unlabeled:
        if sample.split in labeled_splits:
            reason = "has no label" if sample.origin else "has no label: it is in no class directory"
            skipped.append(create_problem(sample, reason))
    samples = [sample for sample in scan.samples if sample.class_name or sample.split not in labeled_splits]
    return replace(scan, samples=samples, skipped=skipped, warnings=warnings)


def validate_usable(scan: DatasetScan, path: str | Path) -> None:
    """Raise UserError unless `scan`, of the data set `path`, has a readable, labeled sample."""
    if not scan.samples:
        first = scan.skipped[0]
        raise UserError(f"none of the {len(scan.skipped)} videos of {path} can be used. {first.path}: {first.reason}")
    if not any(sample.class_name for sample in scan.samples):
        raise UserError(
            f"the videos of {path} are unlabelled. Put them in one directory for each class, or list them in a CSV "
            "file with path and label columns. To label them with a trained model, use fastvar predict"
        )


def validate_trainable(scan: DatasetScan, path: str | Path) -> None:
    """Raise UserError unless `scan`, of the data set `path`, has two training classes and a test sample."""
    validate_usable(scan, path)
    train_classes = {sample.class_name for sample in scan.samples if sample.split == "train"}
    hint = f" ({len(scan.skipped)} videos are unusable; fastvar scan lists them)" if scan.skipped else ""
    if not train_classes:
        if "train" in scan.annotated_splits:
            raise UserError(f"the train split of {path} is unlabelled; training needs a label for each video")
        raise UserError(f"{path} has no train split{hint}. Add one, or generate a split with data.partition=groups")
    if len(train_classes) < 2:
        raise UserError(
            f"{path} has only one class to train on, {train_classes.pop()!r}{hint}. Training needs at least two "
            "classes: give the directory that has one subdirectory for each"
        )
    if not any(sample.split == "test" for sample in scan.samples):
        if scan.leaked:
            raise UserError(
                f"{path} leaves nothing to test on: training sees all {len(scan.leaked)} test videos. "
                f"{scan.leaked[0].path}: {scan.leaked[0].reason}. Test on other videos, or generate a split with "
                "data.partition=groups"
            )
        raise UserError(f"{path} leaves nothing to test on: each class has a single clip, or copies of it. Add videos")


def _get_annotated_splits(samples: list[Sample]) -> set[str]:
    splits = {sample.split for sample in samples}
    if "" in splits and len(splits) > 1:
        origin = next(sample.origin for sample in samples if not sample.split)
        raise UserError(f"{origin}: has no split, though other rows do. Write train, val or test")
    return splits - {""}


def _find_scarce_classes(samples: list[Sample], path: str | Path) -> list[Problem]:
    train, test = (Counter(s.class_name for s in samples if s.split == split) for split in ("train", "test"))
    return [
        Problem(str(path), f"{description} of: {', '.join(sorted(names))}")
        for description, names in (
            ("no training videos", test.keys() - train.keys()),
            ("no test videos", train.keys() - test.keys()),
            ("only one training video", {name for name, count in train.items() if count == 1}),
        )
        if train and test and names
    ]
