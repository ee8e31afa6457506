"""Indexing, decoding and encoding of video files and frame directories."""
