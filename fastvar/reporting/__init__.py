"""Text and images that present data sets, predictions and diagnostics."""
