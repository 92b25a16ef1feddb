"""Matrix Market files with their tables of barcodes and features, as Cell Ranger and others write them."""
