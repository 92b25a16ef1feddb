"""The files in which both sides find tokens and certificates."""

import os
from pathlib import Path
from urllib.parse import quote

# In a folder that `cellfeed credentials` made.
TOKENS, CERTIFICATE, KEY = "tokens", "tls.crt", "tls.key"


def own_token_file(address: str) -> Path:
    """Where a server leaves a token for its own user, on a system that cannot say which user a connection is from."""
    return Path(os.path.expanduser("~"), ".cache", "cellfeed", f"token-{quote(address, safe='')}")


def write_private(path: Path, text: str) -> None:
    """Makes a new file, which no other user can ever have opened."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
