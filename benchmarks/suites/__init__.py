"""Each module has `run()`, which returns its figures."""
