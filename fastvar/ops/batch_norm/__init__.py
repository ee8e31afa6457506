"""Batch norm, fused with the operations around it."""
