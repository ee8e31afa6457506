"""One weight update."""
