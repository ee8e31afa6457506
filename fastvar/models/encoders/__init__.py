"""Pretrained video encoders, and the pooling of their tokens."""
