"""Devices, precisions, processes and CUDA graphs."""
