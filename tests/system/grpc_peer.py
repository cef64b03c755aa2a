"""A gRPC server and client that we did not write.

serve plain|tls|bare   prints its port, then serves; `bare` has no health service
ask ADDRESS SERVICE    prints the answer, or the error's code and message
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

TLS = Path(__file__).parent.parent / "fixtures" / "tls"


def serve(kind: str) -> None:
    server = grpc.server(ThreadPoolExecutor(2))
    if kind != "bare":
        servicer = health.HealthServicer()
        servicer.set("db", health_pb2.HealthCheckResponse.NOT_SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    if kind == "tls":
        pair = ((TLS / "key.pem").read_bytes(), (TLS / "signed.pem").read_bytes())
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


def ask(address: str, service: str) -> None:
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        try:
            status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=20).status
            print(health_pb2.HealthCheckResponse.ServingStatus.Name(status))
        except grpc.RpcError as error:
            print(error.code().name, error.details())


if sys.argv[1] == "serve":
    serve(sys.argv[2])
else:
    ask(sys.argv[2], sys.argv[3])
