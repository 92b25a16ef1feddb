"""Datasets: named sources end to end, on one gene axis and with one set of columns."""
