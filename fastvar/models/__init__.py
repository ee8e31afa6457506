"""The networks. They depend on neither videos nor devices."""
