"""The keeper's gRPC services, through the standard health client."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

Health = health_pb2.HealthCheckResponse


def test_health_follows_the_build(stalled_keeper):
    with grpc.insecure_channel(f"unix:{stalled_keeper.folder}/keeper.sock") as channel:
        stub = health_pb2_grpc.HealthStub(channel)

        def check(service):
            return stub.Check(health_pb2.HealthCheckRequest(service=service)).status

        watch = stub.Watch(health_pb2.HealthCheckRequest())
        assert [check("liveness"), check("readiness")] == [Health.SERVING, Health.NOT_SERVING]
        assert next(watch).status == Health.NOT_SERVING
        stalled_keeper.resume()
        assert next(watch).status == check("readiness") == Health.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            check("other")
