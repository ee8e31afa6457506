"""The Python functions that do the work of whole commands. The commands call the same code."""
