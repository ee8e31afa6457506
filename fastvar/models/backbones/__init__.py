"""Image networks that the models are built on."""
