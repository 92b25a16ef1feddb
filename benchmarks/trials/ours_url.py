"""`ours`, on a manifest of URLs."""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.trials import main, ours


def run(urls: list[str], **settings: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        manifest = Path(folder, "urls.json")
        manifest.write_text(json.dumps(urls))
        return ours.run(str(manifest), **settings)


if __name__ == "__main__":
    main(run)
