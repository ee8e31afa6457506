"""The streams of a model, and their fusion."""
