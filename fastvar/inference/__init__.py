"""Scoring, prediction, evaluation and export."""
