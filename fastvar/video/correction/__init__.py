"""Corrections to the timestamps and pixels that a decoder returns."""
