from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from fastvar.metrics.folds import assign_folds, find_validatable_rows
from fastvar.metrics.scores import Scores
from fastvar.structures.samples import Sample
from fastvar.training import ridge


def make_features(counts, signal, seed, width=40, copies=1):
    """Gaussian classes. The `copies` of a video are near-duplicates in one group."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    features = signal * torch.eye(len(counts), width)[labels] + torch.randn(len(labels), width, generator=generator)
    features = features.repeat_interleave(copies, 0)
    features += 0.01 * torch.randn(features.shape, generator=generator)
    groups = [(int(label), str(row)) for row, label in enumerate(labels) for _ in range(copies)]
    return features, [Sample(Path(str(row)), *group) for row, group in enumerate(groups)]


def fit_and_score(counts, signal, **settings):
    classes = list("abcdef"[: len(counts)])
    weight, bias, held_out_scores = ridge.fit_ridge(*make_features(counts, signal, 0, **settings), classes)
    features, samples = make_features([300] * len(counts), signal, 1, settings.get("width", 40))
    return held_out_scores, Scores(classes, samples, (features.double() @ weight.T + bias).numpy())


@pytest.mark.parametrize("width", [2, 7, 12, 40])
def test_held_out_residuals_match_refitting(width):
    generator = torch.Generator().manual_seed(0)
    inputs, targets = torch.randn(12, width, generator=generator), torch.randn(12, 2, generator=generator).double()
    folds = np.array([0, 1, 1, 2, 1, 1, 3, 3, 1, 2, 4, 1])

    def solve(rows):
        kept = inputs.double()[rows]
        return torch.linalg.solve(kept.T @ kept + 0.5 * torch.eye(width), kept.T @ targets[rows])

    solution, residuals = ridge.RidgeProblem(inputs, targets).solve_system(0.5, folds)
    torch.testing.assert_close(solution, solve(slice(None)))
    for row in range(12):
        torch.testing.assert_close(residuals[row], targets[row] - inputs[row].double() @ solve(folds != folds[row]))


@pytest.mark.parametrize(("class_count", "signal"), [(2, 0), (6, 0), (2, 4.5), (6, 6)])
def test_held_out_accuracy_is_unbiased_with_five_clips_a_class(class_count, signal):
    """The reference is the accuracy on new clips with four clips a class and with five."""
    classes, accuracies = list("abcdef"[:class_count]), {4: [], 5: [], "held_out": []}
    test_features, test_samples = make_features([50] * class_count, signal, 99, width=2000)
    for seed in range(60 // class_count):
        for count in (4, 5):
            weight, bias, scores = ridge.fit_ridge(
                *make_features([count] * class_count, signal, seed, 2000), classes, [1]
            )
            accuracies[count].append(
                Scores(classes, test_samples, (test_features.double() @ weight.T + bias).numpy()).top1
            )
        accuracies["held_out"].append(scores.top1)
    assert np.mean(accuracies[4]) - 0.07 < np.mean(accuracies["held_out"]) < np.mean(accuracies[5]) + 0.07


@pytest.mark.parametrize("group_sizes", [[6000], [3000, 3000]])
def test_large_groups_allocate_no_matrix_of_clips_by_clips(group_sizes):
    class SizeRecorder(TorchFunctionMode):
        max_size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.max_size = max(self.max_size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    features, samples = make_features([3000, 3000], 2, 0, width=16)
    samples = [
        Sample(Path(f"{row % len(group_sizes)}.mp4"), sample.label, seconds=(row, row + 1))
        for row, sample in enumerate(samples)
    ]
    with SizeRecorder() as recorder:
        scores = ridge.fit_ridge(features.numpy(), samples, ["a", "b"])[2]
    assert recorder.max_size <= 2 * features.numel() and scores.top1 > 0.9


def test_penalty_is_selected_by_held_out_scores():
    """The signal is the small difference between two features, which the default penalty suppresses."""
    features, samples = make_features([100, 100], 4, 0, width=30)
    features[:, :2] += 40 * torch.randn(200, 1, generator=torch.Generator().manual_seed(1))
    default_loss = ridge.fit_ridge(features, samples, ["a", "b"], ridge.RIDGE_PENALTIES[:1])[2].loss
    assert ridge.fit_ridge(features, samples, ["a", "b"])[2].loss < 0.5 * default_loss


def test_recalls_are_balanced_with_more_features_than_clips():
    _, test_scores = fit_and_score([100, 10], 4, width=1000)
    recalls = (test_scores.predictions == test_scores.labels).reshape(2, -1).mean(1)
    assert recalls.min() > 0.6 and abs(recalls[0] - recalls[1]) < 0.25


def test_probabilities_are_calibrated():
    _, test_scores = fit_and_score([60] * 4, 2)
    assert test_scores.top1 > 0.7 and test_scores.probabilities.max(1).mean() == pytest.approx(
        test_scores.top1, abs=0.06
    )


def test_near_duplicates_do_not_inflate_confidence():
    held_out_scores, test_scores = fit_and_score([20] * 3, 0, width=200, copies=4)
    assert held_out_scores.top1 < 0.55 and test_scores.probabilities.max(1).mean() < 0.5


def test_rare_class_has_high_recall():
    _, test_scores = fit_and_score([200, 10], 2.5, width=8)
    assert (test_scores.predictions == test_scores.labels)[test_scores.labels == 1].mean() > 0.85


@pytest.mark.parametrize("counts", [[1, 1], [3, 0, 1]])
def test_single_videos_and_absent_classes_give_finite_scores(counts):
    _, test_scores = fit_and_score(counts, 20, width=4)
    assert np.isfinite(test_scores.logits).all() and test_scores.top1 > 0.6


def test_identical_features_give_zero_logits():
    weight, bias, _ = ridge.fit_ridge(torch.ones(6, 5), make_features([4, 2], 0, 0)[1], ["a", "b"])
    torch.testing.assert_close(weight.sum(1) + bias, torch.zeros(2).double())


def make_recordings(seed, recording_count=3, clip_count=8, class_count=4, width=64):
    """Ungrouped clips in two blocks: the first identifies the recording, and the second, noisily, the class."""
    generator = torch.Generator().manual_seed(seed)
    recordings = torch.arange(class_count * recording_count).repeat_interleave(clip_count)
    labels = recordings % class_count
    features = torch.randn(len(labels), 2 * width, generator=generator)
    features[:, :width] += 2 * torch.randn(class_count * recording_count, width, generator=generator)[recordings]
    features[:, width:] += 0.6 * torch.eye(class_count).repeat(1, width // class_count)[labels]
    return features, [Sample(Path(str(row)), int(label)) for row, label in enumerate(labels)], recordings.numpy()


def test_folds_follow_recordings_that_have_no_group():
    features, samples, recordings = make_recordings(0)
    folds = assign_folds(samples, features, 2)
    np.testing.assert_array_equal(folds[:, None] == folds, recordings[:, None] == recordings)


def test_class_of_one_recording_stays_validatable():
    features, samples, _ = make_recordings(0, recording_count=1)
    labels = np.array([sample.label for sample in samples])
    assert find_validatable_rows(labels, assign_folds(samples, features, 2)).all()


def test_block_weights_raise_accuracy_on_new_recordings_and_the_scores_predict_it():
    accuracies = []
    for seed in range(5):
        (features, samples, _), (test_features, test_samples, _) = make_recordings(seed), make_recordings(99, 30)
        for priors in ((), (1, 1)):
            weight, bias, scores = ridge.fit_ridge(features, samples, list("abcd"), block_priors=priors)
            test_scores = Scores(scores.classes, test_samples, (test_features.double() @ weight.T + bias).numpy())
            accuracies.append((scores.to_strict().top1, test_scores.top1))
    (plain_held_out, plain), (held_out, weighted) = np.reshape(accuracies, (-1, 2, 2)).mean(0)
    assert weighted > plain + 0.1 and abs(held_out - weighted) < 0.06 < plain_held_out - plain
