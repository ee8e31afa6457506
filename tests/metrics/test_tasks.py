import numpy as np
import pytest
import torch
from scipy.special import log_softmax

from fastvar.metrics.tasks import SingleLabelTask

TASK = SingleLabelTask()


@pytest.mark.parametrize("seed", range(5))
def test_single_label_task_matches_numpy_with_ties_and_large_logits(seed):
    generator = np.random.default_rng(seed)
    logits, labels = 400.0 * generator.integers(-2, 3, (30, 7)), generator.integers(0, 7, 30)
    tensors, log_probabilities = (torch.from_numpy(logits), torch.from_numpy(labels)), log_softmax(logits, 1)
    np.testing.assert_allclose(TASK.compute_probabilities(tensors[0]), np.exp(log_probabilities), atol=1e-12)
    assert TASK.select_labels(tensors[0]).tolist() == logits.argmax(1).tolist()
    targets = 0.9 * TASK.encode_labels(tensors[1], 7).numpy() + 0.1 / 7
    assert TASK.compute_loss(*tensors, 0.1).item() == pytest.approx(-(targets * log_probabilities).sum())
    for top_k in (1, 5):
        expected_count = (np.argsort(-logits, 1, kind="stable")[:, :top_k] == labels[:, None]).sum()
        assert TASK.count_correct(*tensors, top_k) == expected_count


def test_training_methods_read_no_tensor_values_on_the_host():
    logits, labels = torch.empty(4, 7, device="meta"), torch.empty(4, dtype=torch.int64, device="meta")
    assert TASK.compute_loss(logits, labels).shape == TASK.count_correct(logits, labels).shape == ()
