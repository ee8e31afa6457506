"""Detects events in pipes, cameras and network streams."""
