"""Rows of cells from stored arrays, whichever way those are laid out. No format is known here."""
