"""The certificate authorities that are trusted when the user names none."""

import os
import re
import ssl
from contextlib import suppress
from glob import escape, glob
from pathlib import Path

import grpc

_GRPC_BUNDLE = Path(grpc.__file__).parent / "_cython" / "_credentials" / "roots.pem"
_HASHED_NAME = "[0-9a-f]" * 8 + ".[0-9]*"  # OpenSSL trusts only these files of a folder.
_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----[^-]+-----END \1-----")


def default_authorities() -> bytes | None:
    """The system's, where OpenSSL looks for them, and gRPC's own, as PEM. gRPC alone would use only the latter."""
    env, system = os.environ.get, ssl.get_default_verify_paths()
    files = [env("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", ""), env(system.openssl_cafile_env, system.openssl_cafile)]
    if not os.path.isfile(files[0]):
        files[0] = str(_GRPC_BUNDLE)
    for folder in filter(None, env(system.openssl_capath_env, system.openssl_capath).split(os.pathsep)):
        files += glob(os.path.join(escape(folder), _HASHED_NAME))
    certificates: dict[bytes, None] = {}  # The three lists mostly agree, and every channel parses what it is given.
    for file in files:
        with suppress(OSError):
            certificates.update((match[0], None) for match in _CERTIFICATE.finditer(Path(file).read_bytes()))
    return b"\n".join(certificates) or None
