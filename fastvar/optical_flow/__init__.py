"""Solving, caching and storing flow fields."""
