"""Readers: one file or store each, read in place and never written."""
