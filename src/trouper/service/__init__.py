"""The gRPC server in front of the job store."""
