"""Pages of packed records, in RAM and on disk, under one memory budget. The cache never decides an order."""
