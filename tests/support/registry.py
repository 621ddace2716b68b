"""Debian's build of the reference OCI registry, with one user."""

import base64
import hashlib
import io
import json
import subprocess
import tarfile
from contextlib import suppress
from urllib.request import Request, urlopen

from tests.support.processes import eventually, free_address, http_get
from tools.sandbox import programs

USER, PASSWORD = "reader", "secret"
_HASHED = "$2b$04$R2DaPA/yxVBpOoOf7KFMSuWz8lj31aJSPImTNR0ZlH09c8Ec5pyUm"
_TYPE = "application/vnd.oci.image"


def command(folder, address):
    """It serves what has been pushed to that folder."""
    (users := folder / "users").write_text(f"{USER}:{_HASHED}\n")
    settings = dict(
        version="0.1",
        storage=dict(filesystem=dict(rootdirectory=str(folder))),
        auth=dict(htpasswd=dict(realm="models", path=str(users))),
        http=dict(addr=address),
    )
    (config := folder / "config.json").write_text(json.dumps(settings))
    return [str(programs.unpack_debian("docker-registry") / "usr/bin/docker-registry"), "serve", str(config)]


def push(folder, tags):
    """Each tag of the repository `model` is an image of one layer, with a path for each file or folder."""
    address = free_address()

    def is_up():
        with suppress(OSError):
            return http_get(address, "/")[0] == 200

    with subprocess.Popen(command(folder, address), stdout=subprocess.DEVNULL) as process:
        try:
            eventually(is_up)
            for tag, files in tags.items():
                _push(f"http://{address}/v2/model", tag, files)
        finally:
            process.kill()


def _push(repository, tag, files):
    def send(method, url, content=b"", kind="application/octet-stream"):
        login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        headers = {"Authorization": f"Basic {login}", "Content-Type": kind}
        with urlopen(Request(url, content, headers, method=method)) as reply:
            return reply.headers["Location"]

    def blob(content, kind):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        send("PUT", f"{send('POST', f'{repository}/blobs/uploads/')}&digest={digest}", content)
        return dict(mediaType=f"{_TYPE}.{kind}", digest=digest, size=len(content))

    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for path, source in files.items():
            tar.add(source, path)
    layer = blob(archive.getvalue(), "layer.v1.tar")
    rootfs = dict(type="layers", diff_ids=[layer["digest"]])
    config = json.dumps(dict(architecture=programs.ARCHITECTURE, os="linux", rootfs=rootfs)).encode()
    manifest = dict(schemaVersion=2, config=blob(config, "config.v1+json"), layers=[layer])
    send("PUT", f"{repository}/manifests/{tag}", json.dumps(manifest).encode(), f"{_TYPE}.manifest.v1+json")
