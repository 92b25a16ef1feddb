"""AnnData's layout, over the tree of groups and arrays that HDF5 and Zarr share."""
