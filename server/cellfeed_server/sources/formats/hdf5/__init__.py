"""HDF5 files: H5AD, 10x Genomics and plain tables."""
