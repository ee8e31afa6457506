from dataclasses import replace

import numpy as np
import pytest

from fastvar.metrics.label_errors import find_label_errors
from fastvar.training.ridge import fit_ridge
from tests.synthetic_features import CLASSES, create_features


@pytest.mark.parametrize("seed", range(3))
def test_changed_labels_are_listed_first_with_their_true_class(seed):
    features, samples = create_features(25, 4, signal=0.8, seed=seed)
    generator, true_labels = np.random.default_rng(seed), {}
    for row in generator.choice(500, 15, replace=False):
        sample = samples[row]
        true_labels[str(sample.path)] = CLASSES[sample.label]
        samples[row] = replace(sample, label=(sample.label + int(generator.integers(1, 5))) % 5)
    errors = find_label_errors(fit_ridge(features, samples, CLASSES)[2])
    assert len(errors) <= 50 and all(error["label"] != error["suggested_label"] for error in errors)
    assert sum(error["path"] in true_labels for error in errors[:30]) >= 14
    assert sum(error["suggested_label"] == true_labels.get(error["path"]) for error in errors) >= 13
