"""A stand-in for the Hugging Face hub, with one private model that has two revisions."""

import hashlib
import json
import signal
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
FILE = "model.safetensors"


def weights(commit):
    header = json.dumps({"weight": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}}).encode()
    return len(header).to_bytes(8, "little") + header + commit[:4].encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].split("/")
        commit = next((sha for name, sha in COMMITS.items() if {name, sha} & set(parts)), COMMITS["main"])
        body = weights(commit)
        checksum = hashlib.sha256(body).hexdigest()
        if self.headers["Authorization"] != "Bearer open-sesame":
            self.send_error(401)
            return
        if "tree" in parts:
            lfs = {"oid": checksum, "size": len(body), "pointerSize": 1}
            body = json.dumps(
                [{"type": "file", "path": FILE, "size": len(body), "oid": commit, "lfs": lfs}]
            ).encode()
        elif "api" in parts:
            body = json.dumps(
                {"id": "team/private", "sha": commit, "siblings": [{"rfilename": FILE}]}
            ).encode()
        elif parts[-1] != FILE:
            self.send_error(404)
            return
        self.send_response(200)
        for name, value in {
            "Content-Length": len(body),
            "ETag": f'"{checksum}"',
            "X-Repo-Commit": commit,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
ThreadingHTTPServer(("", 8000), Handler).serve_forever()
