"""Discovery, validation and splitting of data sets."""
