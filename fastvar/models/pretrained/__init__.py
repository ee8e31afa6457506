"""Loading of weights from checkpoints of other formats."""
