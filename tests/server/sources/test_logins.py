"""Logins on AWS and Google Cloud, and buckets that refuse. Every endpoint is on loopback."""

import hashlib
import json
import sys
import time

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from cellfeed_proto.errors import DataError, Error
from cellfeed_server.config.options import SourceOptions, SourceSpec
from cellfeed_server.sources.discovery.discover import expand
from cellfeed_server.sources.formats.tiledb.tiled import context_config
from cellfeed_server.sources.storage import hosts
from cellfeed_server.sources.storage.opening import open_file
from tests.server.sources import parquet_writers as parquet
from tests.server.sources.gene_major_writers import write_market
from tests.server.sources.opened import matrix, opened
from tests.server.sources.test_s3_faults import Front, front  # noqa: F401  (a fixture)
from tests.server.sources.test_stores import s3  # noqa: F401  (a fixture)
from tests.support import free_port, make_cells
from tests.web import RangeHandler, WebServer

SOON, LATER = "2001-01-01T00:00:00Z", "2099-01-01T00:00:00Z"


@pytest.fixture
def bucket(front, monkeypatch, tmp_path):  # noqa: F811
    """`refusal` may give a status, headers and a code for a request. `asked` lists every request's path."""

    class Refusing(Front):
        def do_GET(self):
            front.asked.append(self.path)
            if (refusal := front.refusal(self)) is None:
                return super().do_GET()
            status, headers, code = refusal
            body = b"" if self.command == "HEAD" else f"<Error><Code>{code}</Code></Error>".encode()
            self.answer(status, [*headers.items(), ("Content-Length", len(body))], body)

        do_HEAD = do_GET

    front.RequestHandlerClass, front.asked, front.refusal = Refusing, [], lambda request: None
    front.client.put_object(Bucket="cells", Key="a", Body=b"cells")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setattr(hosts, "_PAUSES", (0.001, 0.001))
    return front


@pytest.fixture
def profile(bucket, monkeypatch, tmp_path):
    """Writes the settings of the profile in use."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("HOME", str(tmp_path))
    head = f"[profile lab]\nendpoint_url = {bucket.url}\n"
    return lambda settings: (tmp_path / "AWS_CONFIG_FILE").write_text(head + settings)


def read(url="s3://cells/a", **options):
    return open_file(url, SourceOptions(**options)).read(0, 5)


def upload(bucket, folder):
    for path in folder.rglob("*"):
        if path.is_file():
            bucket.client.upload_file(str(path), "cells", str(path.relative_to(folder.parent)))


def test_a_profile_is_read_again_once_its_keys_have_expired(bucket, profile):
    profile("aws_access_key_id = old\naws_secret_access_key = s\n")
    assert read() == b"cells" and "Credential=old/" in bucket.signed
    bucket.refusal = lambda request: (400, {}, "ExpiredToken") if "=old/" in request.headers["Authorization"] else None
    with pytest.raises(Error, match="login has expired; log in again"):
        read()
    profile("aws_access_key_id = new\naws_secret_access_key = s\n")
    assert read() == b"cells" and "Credential=new/" in bucket.signed


def test_a_profile_that_is_missing_or_lacks_its_library_is_named(profile, monkeypatch):
    with pytest.raises(DataError, match=r"\(lab\) could not be found.*AWS_PROFILE"):
        read()
    monkeypatch.setitem(sys.modules, "botocore.exceptions", None)
    with pytest.raises(Error, match=r"cellfeed\[aws\]"):
        read()


def test_single_sign_on_gives_keys_and_renews_them(bucket, profile, tmp_path, monkeypatch):
    class Portal(RangeHandler):
        def do_GET(self):
            given.append(self.headers["x-amz-sso_bearer_token"])
            minutes = 5 if len(given) == 1 else 600  # botocore renews keys that have under ten minutes left.
            keys = {"accessKeyId": f"key{len(given)}", "secretAccessKey": "s", "sessionToken": "t"}
            role = {**keys, "expiration": int(time.time() + 60 * minutes) * 1000}
            self.answer(200, body=json.dumps({"roleCredentials": role}).encode())

    given, start = [], "https://lab.example/start"
    (cache := tmp_path / ".aws/sso/cache").mkdir(parents=True)
    token = {"accessToken": "signed-in", "expiresAt": LATER}
    (cache / f"{hashlib.sha1(start.encode()).hexdigest()}.json").write_text(json.dumps(token))
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(cache))
    profile(f"sso_start_url = {start}\nsso_region = us-east-1\nsso_account_id = 123456789012\nsso_role_name = reader\n")
    with WebServer(tmp_path) as portal:
        portal.RequestHandlerClass = Portal
        monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", portal.url)
        assert [read() for _ in range(3)] == [b"cells"] * 3
    assert given == ["signed-in"] * 2 and "Credential=key2/" in bucket.signed


def test_the_option_beats_every_variable_for_the_endpoint(bucket, monkeypatch):
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    assert read(s3_endpoint=bucket.url) == b"cells"


@pytest.mark.parametrize("status", [301, 400])
def test_the_region_is_learned_for_listings_and_for_tiledb(bucket, tmp_path, status):
    def elsewhere(request):
        if "/eu-north-1/" not in (request.headers["Authorization"] or ""):
            return status, {"x-amz-bucket-region": "eu-north-1"}, "AuthorizationHeaderMalformed"

    write_market(tmp_path / "lab", make_cells(5))
    upload(bucket, tmp_path / "lab")
    bucket.refusal, spec = elsewhere, SourceSpec(path="s3://cells/lab", s3_endpoint=bucket.url, s3_region="us-west-2")
    assert [found.path for found in expand(spec)] == ["s3://cells/lab/matrix.mtx.gz"]
    assert dict(context_config(spec.path, spec))["vfs.s3.region"] == "eu-north-1"


def test_a_refused_listing_reads_as_a_refused_file_and_named_files_need_none(bucket, tmp_path):
    cells = make_cells(20)
    write_market(tmp_path / "lab/market", cells)
    parquet.write_tahoe(tmp_path / "lab/atlas", [cells])
    upload(bucket, tmp_path / "lab")
    bucket.refusal = lambda request: (403, {}, "AccessDenied") if "list-type" in request.path else None
    with pytest.raises(DataError, match=r"^s3://cells/lab: its server answered 403 AccessDenied; .*requester_pays"):
        expand(SourceSpec(path="s3://cells/lab", s3_endpoint=bucket.url))
    # Such a bucket also refuses to say that a file is missing.
    listed = {f"/cells/{path.relative_to(tmp_path)}" for path in tmp_path.rglob("*")}
    bucket.refusal = lambda request: None if request.path in listed else (403, {}, "AccessDenied")
    for key in ("market/matrix.mtx.gz", "atlas/data/train-00000-of-00001.parquet"):
        (spec,) = expand(SourceSpec(path=f"s3://cells/lab/{key}", s3_endpoint=bucket.url))
        np.testing.assert_array_equal(matrix(opened(spec.path, s3_endpoint=bucket.url)), cells.X.toarray())


@pytest.mark.parametrize("end", ["", "/*"])
def test_pictures_cost_no_listing(bucket, end):
    for key in ("a.h5ad", *(f"{number}.png" for number in range(50))):
        bucket.client.put_object(Bucket="cells", Key=f"lab/{key}", Body=b"")
    (spec,) = expand(SourceSpec(path=f"s3://cells/lab{end}", s3_endpoint=bucket.url))
    assert spec.path == "s3://cells/lab/a.h5ad" and len(bucket.asked) == 1


def test_a_key_with_two_slashes_is_named_and_fails_only_its_own_folder(bucket):
    for key in ("lab//log.txt", "lab/b/c.h5ad"):
        bucket.client.put_object(Bucket="cells", Key=key, Body=b"")
    with pytest.raises(DataError, match=r'cannot be listed .*"lab//".*give a folder without it'):
        expand(SourceSpec(path="s3://cells/lab", s3_endpoint=bucket.url))
    (spec,) = expand(SourceSpec(path="s3://cells/lab/b", s3_endpoint=bucket.url))
    assert spec.path == "s3://cells/lab/b/c.h5ad"


def test_tiledb_takes_the_proxy_that_the_environment_names(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", "http://me:p%40ss@127.0.0.1:3128")
    config = dict(context_config("s3://cells/store", SourceOptions(s3_anonymous=True)))
    found = [config[f"vfs.s3.proxy_{name}"] for name in ("scheme", "host", "port", "username", "password")]
    assert found == ["http", "127.0.0.1", "3128", "me", "p@ss"]


@pytest.fixture
def google(tmp_path, monkeypatch):
    """A bucket, and an impersonated gcloud login whose first token has expired by the time it comes."""

    class TokenService(RangeHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            reply = {"access_token": "own", "expires_in": 3600}
            if self.path.endswith(":generateAccessToken"):
                web.tokens += 1
                reply = {"accessToken": f"token{web.tokens}", "expireTime": SOON if web.tokens == 1 else LATER}
            self.answer(200, body=json.dumps(reply).encode())

    (tmp_path / "cells").mkdir()
    (tmp_path / "cells/a").write_bytes(b"cells")
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    key = rsa.generate_private_key(65_537, 2_048).private_bytes(*encoding).decode()
    with WebServer(tmp_path) as web, WebServer(tmp_path).with_tls(tmp_path) as service:
        service.RequestHandlerClass, web.tokens, web.logins = TokenService, 0, []
        web.admits = lambda method, query, headers: web.logins.append(headers["Authorization"]) or True
        own = {
            "type": "service_account",
            "client_email": "a@b",
            "private_key": key,
            "token_uri": f"{service.url}/token",
        }
        url = f"{service.url}/v1/projects/-/serviceAccounts/reader@b:generateAccessToken"
        login = {"type": "impersonated_service_account", "service_account_impersonation_url": url}
        web.login = tmp_path / ".config/gcloud/application_default_credentials.json"
        web.login.parent.mkdir(parents=True)
        web.login.write_text(json.dumps({**login, "source_credentials": own}))
        # Whatever else the library may ask of Google finds a closed port.
        closed = {"https_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "127.0.0.1"}
        for name, value in {"HOME": str(tmp_path), "STORAGE_EMULATOR_HOST": web.url, **closed}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "lab")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        yield web


def test_an_impersonated_login_is_renewed_and_does_not_break_unsigned_reads(google, monkeypatch):
    assert read("gs://cells/a", s3_anonymous=True) == b"cells"
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(google.login))
    assert [read("gs://cells/a") for _ in range(3)] == [b"cells"] * 3
    assert google.logins == [None, "Bearer token1", "Bearer token2", "Bearer token2"]
