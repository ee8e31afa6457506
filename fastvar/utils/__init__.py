"""Helpers that are independent of videos and models. Importing this package does not import torch."""
