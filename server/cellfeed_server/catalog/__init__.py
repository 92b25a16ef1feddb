"""Datasets: named sources end to end, on one gene axis and with one set of labels, and the queries on them."""
