"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

COMMIT = "a" * 40
_FILES = "/team/model/resolve/"


def _files_in(folder):
    return {str(each.relative_to(folder)): each for each in folder.rglob("*") if each.is_file()}


def _entry(name, path):
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return {"type": "file", "path": name, "size": path.stat().st_size, "oid": digest}


def add_snapshot(cache, name, ref, commit):
    """Points a ref of a hub cache at a commit, and gives the place for that commit's files."""
    repository = cache / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / ref).write_text(commit)
    return repository / "snapshots" / commit


@contextmanager
def stand_in_hub(tmp_path):
    """Offers a folder as team/model to processes that start meanwhile, and counts the bytes it sends."""
    offer = SimpleNamespace(folder=tmp_path / "offered", sent=0, commit=COMMIT)
    offer.folder.mkdir()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, files = unquote(self.path.partition("?")[0]), _files_in(offer.folder)
            if path.startswith("/api/models/team/model/tree/"):
                body = json.dumps([_entry(*each) for each in files.items()]).encode()
            elif path.startswith("/api/models/team/model"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "team/model", "sha": offer.commit, "siblings": siblings}).encode()
            elif path.startswith(_FILES) and (file := files.get(path.split("/", 5)[5])):
                body = file.read_bytes()
            else:
                self.send_response(404)
                if path.startswith(_FILES):  # the client tells a missing file from a missing model by this
                    self.send_header("X-Error-Code", "EntryNotFound")
                self.end_headers()
                return
            if wanted := self.headers["Range"]:
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                body = body[first : last + 1]
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", offer.commit)
            self.end_headers()
            if self.command == "GET":
                offer.sent += len(body)
                self.wfile.write(body)

        do_HEAD = do_GET  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ.update(HF_HOME=str(tmp_path / "hf"), HF_HUB_CACHE=str(tmp_path / "hub"))
        os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HUB_OFFLINE="0")
        yield offer
        server.shutdown()
