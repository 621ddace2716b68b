"""A real S3 server, and a relay before it that makes faults and stands in for the clouds' identities."""

import base64
import json
import os
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.session
import google_crc32c

from tests.support.processes import eventually, free_address, http_get
from tools.sandbox import programs

KEYS = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "open-sesame"}
# No client may look for a cloud's metadata server, or read the user's own keys.
NO_CLOUD = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "CLOUDSDK_CONFIG": os.devnull,
    "NO_GCE_CHECK": "true",
    **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), "127.0.0.1:1"),
}
TOKEN = "token-of-the-pod"


def without_cloud():
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "GOOGLE_", "S3_"))
    }
    return kept | NO_CLOUD


@contextmanager
def server(folder, address, prefix=()):
    env = {
        "HOME": str(folder),
        "PATH": os.environ["PATH"],
        "MINIO_ROOT_USER": KEYS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": KEYS["AWS_SECRET_ACCESS_KEY"],
        "MINIO_KMS_SECRET_KEY": f"key:{base64.b64encode(bytes(32)).decode()}",
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = [*prefix, programs.find("minio"), "server", "--quiet", "--address", address, folder / "data"]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


class Store:
    """With the bucket `models`, and the bucket `public`, which anyone may read."""

    def __init__(self, address):
        self.address = address
        self.env = {**KEYS, "AWS_ENDPOINT_URL": f"http://{address}"}
        self.s3 = self.client("s3")
        for name in ("models", "public"):
            self.s3.create_bucket(Bucket=name)
        allowed = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
        allowed["Resource"] = ["arn:aws:s3:::public", "arn:aws:s3:::public/*"]
        policy = {"Version": "2012-10-17", "Statement": [allowed]}
        self.s3.put_bucket_policy(Bucket="public", Policy=json.dumps(policy))

    def client(self, service):
        keys = {name.lower(): value for name, value in KEYS.items()}
        return botocore.session.get_session().create_client(
            service, "us-east-1", endpoint_url=f"http://{self.address}", **keys
        )

    def put(self, key, content, bucket="models", parts=(), **options):
        """`parts` are the sizes of all but the last part of a multipart upload."""
        place = dict(Bucket=bucket, Key=key)
        if not parts:
            self.s3.put_object(**place, Body=content, **options)
            return
        place["UploadId"] = self.s3.create_multipart_upload(**place, **options)["UploadId"]
        sent, start = [], 0
        for number, size in enumerate([*parts, len(content) - sum(parts)], 1):
            reply = self.s3.upload_part(**place, PartNumber=number, Body=content[start : start + size])
            sent.append({"PartNumber": number, "ETag": reply["ETag"]})
            start += size
        self.s3.complete_multipart_upload(**place, MultipartUpload={"Parts": sent})


@contextmanager
def store_in(folder):
    with server(folder, address := free_address()) as process:

        def is_up():
            assert process.poll() is None
            with suppress(OSError):
                return http_get(address, "/minio/health/cluster")[0] == 200

        eventually(is_up)
        yield Store(address)


class _Relaying(BaseHTTPRequestHandler):
    def do_GET(self):
        relay, headers = self.server, dict(self.headers)
        if self.path.startswith("/computeMetadata") or self.path == "/":
            account = {"email": "pod@example.com", "scopes": [], "access_token": TOKEN, "expires_in": 3600}
            return self.answer(
                200, {"Metadata-Flavor": "Google", "Content-Type": "application/json"}, account
            )
        if self.path == "/pod-identity":
            keys = relay.temporary_keys()
            allowed = self.headers["Authorization"] == TOKEN
            return self.answer(200 if allowed else 403, {}, {**keys, "Token": keys["SessionToken"]})
        if relay.is_gcs and self.headers["Authorization"] != relay.authorization:
            return self.answer(403, {}, b"<Error><Code>AccessDenied</Code></Error>")
        if relay.is_gcs:
            headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        status, headers, body = self.upstream(self.command, headers)
        if relay.is_gcs and self.command == "HEAD" and status == 200:
            crc = google_crc32c.Checksum(self.upstream("GET", {})[2]).digest()
            headers["x-goog-hash"] = f"crc32c={base64.b64encode(crc).decode()}"
        if span := self.headers["Range"]:
            relay.ranges.append(span)
        elif self.command == "GET":  # an edit may change a listing's length
            headers.pop("Content-Length", None)
        return self.answer(status, headers, relay.edit(span, body))

    do_HEAD = do_GET  # noqa: N815

    def do_POST(self):
        asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/token":
            return self.answer(200, {}, {"access_token": TOKEN, "expires_in": 3600})
        assert f"WebIdentityToken={TOKEN}" in asked
        keys = "".join(f"<{name}>{value}</{name}>" for name, value in self.server.temporary_keys().items())
        tag = "AssumeRoleWithWebIdentityResult"
        result = f"<{tag}><Credentials>{keys}</Credentials></{tag}>"
        return self.answer(200, {}, f"<Response>{result}</Response>".encode())

    def upstream(self, method, headers):
        with closing(HTTPConnection(self.server.store.address)) as connection:
            connection.request(method, self.path, headers=headers)
            reply = connection.getresponse()
            return reply.status, dict(reply.getheaders()), reply.read()

    def answer(self, status, headers, body):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(OSError):  # the keeper has been killed
            self.send_response_only(status)
            for name, value in {"Content-Length": len(body), **headers, "Connection": "close"}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)


class Relay(ThreadingHTTPServer):
    """`edit` gets each answer's range and body. As GCS, it wants `authorization` and gives CRC32Cs."""

    request_queue_size = 64

    def __init__(self, store):
        super().__init__(("127.0.0.1", 0), _Relaying)
        self.store, self.ranges, self.edit = store, [], lambda span, body: body
        self.is_gcs, self.authorization = False, f"Bearer {TOKEN}"
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        self.env = {**KEYS, "AWS_ENDPOINT_URL": self.url, "STORAGE_EMULATOR_HOST": self.url}
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def temporary_keys(self):
        role = dict(RoleArn="arn:aws:iam::0:role/reader", RoleSessionName="pod")
        keys = self.store.client("sts").assume_role(**role)["Credentials"]
        return keys | {"Expiration": keys["Expiration"].isoformat()}
