"""Certificates, and a loopback proxy that can cut or slow a connection."""

import datetime
import ipaddress
import socket
import threading
import time
from contextlib import suppress


def certificates(folder, *addresses):
    """Writes ca.pem, and a .pem and .key each for `server` and `client`."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    now, pem = datetime.datetime.now(datetime.UTC), serialization.Encoding.PEM
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", "server", "client")}
    hosts = [x509.DNSName("localhost"), *(x509.IPAddress(ipaddress.ip_address(ip)) for ip in ("127.0.0.1", *addresses))]
    for name, key in keys.items():
        subject, issuer = (x509.Name.from_rfc4514_string(f"CN={common}") for common in (name, "ca"))
        day = datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        builder = builder.add_extension(x509.BasicConstraints(name == "ca", None), True)
        builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        builder = builder.add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(keys["ca"].public_key()), False
        )
        builder = builder.add_extension(x509.KeyUsage(True, *[False] * 4, name == "ca", *[False] * 3), True)
        builder = builder.add_extension(x509.SubjectAlternativeName(hosts), False)
        (folder / f"{name}.pem").write_bytes(builder.sign(keys["ca"], hashes.SHA256()).public_bytes(pem))
        (folder / f"{name}.key").write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )


class Proxy:
    """Ends each connection after `cut_after` bytes from the server, and passes at most `rate` bytes a second."""

    def __init__(self, target, cut_after=float("inf"), rate=float("inf")):
        host, port = target.rsplit(":", 1)
        self._target, self._cut_after, self._rate, self.cuts = (host, int(port)), cut_after, rate, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._target)
                threading.Thread(target=self._pump, args=(near, far, float("inf")), daemon=True).start()
                threading.Thread(target=self._pump, args=(far, near, self._cut_after), daemon=True).start()

    def _pump(self, source, sink, left):
        with suppress(OSError):
            while left > 0 and (data := source.recv(int(min(left, 1 << 16)))):
                sink.sendall(data)
                left -= len(data)
                time.sleep(len(data) / self._rate)
        self.cuts += left <= 0
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
