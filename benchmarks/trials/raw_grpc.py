"""The most that Python gRPC moves with cellfeed's options: one ready-made 1 MiB message, again and again."""

import asyncio
import subprocess
import sys
import time
from typing import Any

import grpc
import uvloop

from benchmarks.trials import main
from cellfeed_proto.channel import SERVER_OPTIONS, client_options

MESSAGES = 4_000


async def serve() -> None:
    async def stream(request: bytes, context: Any) -> None:
        message = bytes(1 << 20)
        for _ in range(MESSAGES):
            await context.write(message)

    server = grpc.aio.server(options=SERVER_OPTIONS)
    handlers = {"Get": grpc.unary_stream_rpc_method_handler(stream)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Raw", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await asyncio.sleep(120)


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
    main(run) if len(sys.argv) > 1 else uvloop.run(serve())
