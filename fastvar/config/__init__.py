"""The typed sections of settings that all streams share."""
