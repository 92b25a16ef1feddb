"""Adapters for other frameworks. Each module imports its framework, and names the extra if that is missing."""
