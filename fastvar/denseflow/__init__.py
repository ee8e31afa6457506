"""The implementation of `fastvar flow`."""
