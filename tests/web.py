"""A web server on loopback that gives a folder's files by ranges, and can be made slow, faulty or wrong."""

import os
import re
import socket
import ssl
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.network import certificates

CUT_BODY, NO_ANSWER = "cut", "none"


class RangeHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        web, (name, _, query) = self.server, self.path[1:].partition("?")
        time.sleep(web.delay)
        path, fault = os.path.join(web.folder, web.file_of(unquote(name), query)), web.fault()
        if fault == NO_ANSWER:
            self.close_connection = True
        elif isinstance(fault, int):
            self.answer(fault, web.fault_headers)
        elif name.startswith("moved/"):
            web.redirects += 1
            self.answer(302, {"Location": web.moved_to + self.path.removeprefix("/moved")})
        elif not web.admits(self.command, query, self.headers):
            self.answer(403, body=f"<Error><Code>AccessDenied</Code>{self.path}</Error>".encode())
        elif not os.path.isfile(path):
            self.answer(404)
        else:
            with open(path, "rb") as file:
                self.send_range(file, unquote(name), fault)

    do_HEAD = do_GET

    def send_range(self, file, name, fault):
        web, status = self.server, os.fstat(file.fileno())
        tags = {"ETag": f'"{status.st_mtime_ns}"', "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
        headers, size = {key: tags[key] for key in web.validators}, status.st_size
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "") if web.ranges else None
        start, stop = (int(wanted[1]), min(int(wanted[2] or size) + 1, size)) if wanted else (0, size)
        if wanted and start >= size:
            return self.answer(416)
        if wanted:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.answer(206 if wanted else 200, {**headers, "Content-Length": stop - start})
        if self.command == "GET" and stop > start:
            web.requests.append((name, start, stop))
            self.close_connection |= fault == CUT_BODY
            if count := (stop - start) // 2 if fault == CUT_BODY else stop - start:
                self.connection.sendfile(file, start, count)

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class WebServer(ThreadingHTTPServer):
    """`/moved/NAME` redirects to `/NAME`. `requests` lists the (name, start, stop) of every range sent."""

    request_queue_size = socket.SOMAXCONN

    def __init__(self, folder, delay=0.0, ranges=True, validators=("ETag", "Last-Modified")):
        super().__init__(("127.0.0.1", 0), RangeHandler)
        self.folder, self.delay, self.ranges, self.validators, self.requests = folder, delay, ranges, validators, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.moved_to, self.redirects = "", 0
        self.fault = lambda: None  # Or a status, CUT_BODY or NO_ANSWER, for each request.
        self.fault_headers = {}
        self.file_of = lambda name, query: name
        self.admits = lambda method, query, headers: True

    def with_tls(self, folder):
        """`folder` gets the certificates. Clients must trust its ca.pem."""
        certificates(folder)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / "server.pem", folder / "server.key")
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = self.url.replace("http:", "https:")
        return self

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client may hang up at any time."""
