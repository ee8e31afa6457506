"""Recipes and overrides, as the typed settings of a run."""
