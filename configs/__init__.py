"""The recipes that ship with fastvar, as YAML."""
