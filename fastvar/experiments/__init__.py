"""Several configs trained over splits and seeds."""
