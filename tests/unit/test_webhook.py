import contextlib
import ssl
import subprocess

from tests.support.snapshots import cache
from weightcache_operator.admission.admit import guess_claim
from weightcache_operator.admission.server import Certificate
from weightcache_operator.api.status import ReplicaStatus, Status


def test_the_guess_is_among_the_warm_replicas_with_room():
    states = [
        ("Ready", 0, True),
        ("Ready", 0, True),
        ("Ready", 1, True),
        ("Filling", 0, True),
        ("Ready", 0, False),
    ]
    replicas = [
        ReplicaStatus(pod="", resource_claim=str(index), stage=stage, engine_pods=engines, up_to_date=current)
        for index, (stage, engines, current) in enumerate(states)
    ]
    owner = cache(gpus=1).model_copy(update={"status": Status(replica_statuses=replicas)})
    assert {guess_claim("llama", owner) for _ in range(100)} == {"0", "1"}


def issue(folder, key="tls.key"):
    flags = [
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-subj",
        "/CN=webhook",
    ]
    subprocess.run(["openssl", "req", *flags, "-keyout", key, "-out", "tls.crt"], cwd=folder, check=True)
    return ssl.PEM_cert_to_DER_cert((folder / "tls.crt").read_text())


def presented(context):
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = trusting.wrap_bio(down, up), context.wrap_bio(up, down, server_side=True)
    for side in (client, server, client):
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return client.getpeercert(binary_form=True)


def test_a_renewed_certificate_is_served_and_a_mismatched_one_is_not(tmp_path):
    first = issue(tmp_path)
    certificate = Certificate(tmp_path)
    issue(tmp_path, key="another.key")
    certificate.refresh()
    assert presented(certificate.context) == first
    second = issue(tmp_path)
    certificate.refresh()
    assert presented(certificate.context) == second
