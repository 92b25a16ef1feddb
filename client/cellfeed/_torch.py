"""What torch knows of this process, asked without importing it."""

import sys
from typing import Any


def worker_info() -> Any:
    """torch's record of this DataLoader worker, or None in any other process."""
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if hasattr(data, "get_worker_info") else None  # type: ignore[union-attr]
