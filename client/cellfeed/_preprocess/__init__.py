"""The public preprocessing steps."""
