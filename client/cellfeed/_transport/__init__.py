"""From a request to checked rows: calls, retries, replicas, and the hooks for fork and exit."""
