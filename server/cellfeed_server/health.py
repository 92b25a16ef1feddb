"""`python -m cellfeed_server.health HOST:PORT` exits with 0 if the server there is serving. For container checks."""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

if __name__ == "__main__":
    with grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5).status
        except grpc.RpcError as error:
            sys.exit(f"{sys.argv[1]}: {error.code().name}")
    sys.exit(0 if status == health_pb2.HealthCheckResponse.SERVING else f"{sys.argv[1]}: not serving")
