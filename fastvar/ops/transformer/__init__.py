"""Fused transformer layers."""
