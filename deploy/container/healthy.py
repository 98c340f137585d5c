"""Exits with 0 if the job service in this container is serving. Compose has no gRPC probe of its own."""

import sys
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

stub: Any = HealthStub(grpc.insecure_channel("127.0.0.1:50051", [("grpc.enable_http_proxy", 0)]))
try:
    answer = stub.Check(HealthCheckRequest(), timeout=5)
except grpc.RpcError as error:
    sys.exit(str(error))
sys.exit(answer.status != answer.SERVING)
