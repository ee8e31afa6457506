"""Registers the fake operations. Only the autotuner's workers import it."""

from fastvar.ops.dispatch import OPERATIONS
from tests.ops.tuning.fake_operations import FAKE_OPERATIONS

OPERATIONS.update(FAKE_OPERATIONS)
