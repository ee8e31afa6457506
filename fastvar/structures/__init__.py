"""Records that several packages exchange."""
