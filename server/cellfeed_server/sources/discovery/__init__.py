"""From a path to open sources. Only this folder knows every format."""
