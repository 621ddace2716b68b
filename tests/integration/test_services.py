"""The keeper's gRPC services, through the standard health client."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.keys import channel_to, keyed
from tests.support.processes import eventually, free_address
from weightcache.protocol import messages as pb
from weightcache.protocol.services import GET_MANIFEST, GET_STATUS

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


def test_tls_serves_health_and_status_but_no_manifest(serve, assorted_file):
    address = free_address()
    keeper = serve(assorted_file, "--status-address", address, env=keyed())
    eventually(lambda: keeper.status().ready)
    with channel_to(address) as channel:
        assert (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
            == Health.SERVING
        )
        assert len(GET_STATUS.on(channel)(pb.StatusRequest()).shards) == 1
        with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            GET_MANIFEST.on(channel)(pb.ManifestRequest())
