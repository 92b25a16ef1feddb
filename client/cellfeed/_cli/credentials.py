"""`cellfeed credentials`: all that a server on an open address needs."""

import secrets
import shlex
import socket
from pathlib import Path

import click

from cellfeed._certificates import covers, self_signed
from cellfeed_proto.credentials import CERTIFICATE, KEY, TOKENS, write_private
from cellfeed_proto.errors import Error


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("hosts", nargs=-1, metavar="[HOST]...")
def credentials(folder: Path, hosts: tuple[str, ...]) -> None:
    """Make a token and a TLS certificate in FOLDER, for `serve --credentials FOLDER`.

    The certificate is for this machine's name, loopback, and each HOST: any other name or IP address that trainers
    dial. Files that are already there are kept.
    """
    tokens, certificate, key = folder / TOKENS, folder / CERTIFICATE, folder / KEY
    try:
        if not certificate.exists() and not key.exists():
            pair = self_signed([*hosts, socket.gethostname(), "localhost", "127.0.0.1", "::1"])
            write_private(key, pair.key)
            write_private(certificate, pair.certificate)
        elif not (key.exists() and certificate.exists() and covers(certificate.read_bytes(), hosts)):
            raise Error(
                f"the certificate in {folder} is incomplete, has expired, or is for other hosts; "
                f"delete {CERTIFICATE} and {KEY} there, and run this again"
            )
        if not tokens.exists():
            write_private(tokens, secrets.token_urlsafe() + "\n")
    except OSError as error:
        raise Error(f"{folder} cannot be written ({error.strerror}); give a folder of your own") from None
    click.echo(f"Serve with: --credentials {shlex.quote(str(folder))}")
    click.echo(f"Give trainers the token in {tokens}, and a copy of {certificate}.")
