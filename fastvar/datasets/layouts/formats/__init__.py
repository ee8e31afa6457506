"""The formats of label files. Each module has one `LabelFormat`, named `FORMAT`."""
