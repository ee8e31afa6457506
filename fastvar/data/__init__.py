"""From samples to batches: sampling, augmentation and loading."""
