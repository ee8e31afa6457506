"""Reads a video forward only, as a pipe or a camera delivers it."""
