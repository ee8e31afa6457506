"""Flow clips, rendered from the flow store."""
