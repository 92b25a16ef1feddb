"""Zarr stores. Imported only when a source is one."""
