#!/bin/sh
# Writes the Python stubs under the given folder. The environment that `make install` builds must be first on PATH.
exec python -m grpc_tools.protoc --proto_path="$(dirname "$0")" \
  --python_out="$1" --grpc_python_out="$1" --mypy_out="quiet:$1" --mypy_grpc_out="quiet,only_sync:$1" \
  trouper/v1/job_service.proto
