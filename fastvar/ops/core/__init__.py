"""Shared infrastructure of the operations: the extension, operator registration and memory formats."""
