"""SOMA stores, cellarr collections and plain TileDB arrays. Imported only when a source is one."""
