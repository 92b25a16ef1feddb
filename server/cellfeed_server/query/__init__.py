"""Queries, resolved against a dataset: filters, splits, groups, fields and warnings."""
