"""Parquet with a row for each cell: a list of gene tokens, a list of values, and other columns."""
