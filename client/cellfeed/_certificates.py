"""A certificate that signs itself. A client trusts it by holding a copy."""

import datetime
import ipaddress
from collections.abc import Iterable
from typing import Any, NamedTuple

from cellfeed_proto.errors import Error, need, short

_LIFE = datetime.timedelta(days=825)
_CLOCK_SKEW = datetime.timedelta(days=1)


class KeyPair(NamedTuple):
    """As PEM."""

    certificate: str
    key: str


def self_signed(hosts: Iterable[str]) -> KeyPair:
    """For these names and IP addresses. It cannot vouch for any other certificate."""
    x509 = _x509()
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    serial = x509.random_serial_number()
    name = x509.Name.from_rfc4514_string(f"CN=cellfeed {serial:x}")  # Unique, so that several can share a file.
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), serial, now - _CLOCK_SKEW, now + _LIFE)
    builder = builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
    builder = builder.add_extension(x509.SubjectAlternativeName(map(_entry, dict.fromkeys(hosts))), critical=False)
    pem = serialization.Encoding.PEM
    return KeyPair(
        builder.sign(key, hashes.SHA256()).public_bytes(pem).decode(),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode(),
    )


def covers(certificate: bytes, hosts: Iterable[str]) -> bool:
    """Whether it is a certificate that names all these hosts, and has not expired."""
    x509 = _x509()
    try:
        loaded = x509.load_pem_x509_certificate(certificate)
        named = loaded.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.ExtensionNotFound):
        return False
    current = loaded.not_valid_after_utc > datetime.datetime.now(datetime.UTC)
    return current and all(_entry(host) in named for host in hosts)


def _entry(host: str) -> Any:
    try:
        return _x509().IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not host or not host.isascii() or set(host) & set(":/, "):
            raise Error(f"{short(host)} is not a host; give a name or an IP address, with no port") from None
        return _x509().DNSName(host)


def _x509() -> Any:
    need("cryptography", "server", "making a certificate")
    from cryptography import x509

    return x509
