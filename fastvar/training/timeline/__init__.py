"""The last stage of a run on recordings: heads, smoothing and thresholds for the windows of a timeline."""
