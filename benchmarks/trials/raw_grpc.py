"""The most that Python gRPC moves with cellfeed's options: one ready-made 1 MiB message, again and again."""

import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import grpc

from benchmarks.trials import main
from cellfeed_proto.channel import SERVER_OPTIONS, client_options
from cellfeed_server.service.host import THREADS

MESSAGES = 4_000


def serve() -> None:
    def stream(request: bytes, context: Any) -> Iterator[bytes]:
        return repeat(bytes(1 << 20), MESSAGES)

    handler = grpc.method_handlers_generic_handler("Raw", {"Get": grpc.unary_stream_rpc_method_handler(stream)})
    server = grpc.server(THREADS, [handler], options=SERVER_OPTIONS)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination(120)


def run() -> dict[str, float]:
    with subprocess.Popen([sys.executable, "-m", __spec__.name], stdout=subprocess.PIPE, text=True) as server:
        try:
            with grpc.insecure_channel(f"127.0.0.1:{int(server.stdout.readline())}", client_options(False)) as channel:
                started = time.perf_counter()
                size = sum(map(len, channel.unary_stream("/Raw/Get")(b"")))
                return {"gigabytes_per_second": size / (time.perf_counter() - started) / 1e9}
        finally:
            server.kill()


if __name__ == "__main__":
    main(run) if len(sys.argv) > 1 else serve()
