"""A scripted stand-in for SGLang, which needs a GPU. It needs only the standard library.

It has SGLang's processes, sockets, ready files and health, as tests/engines/wheels finds them in the
wheel, and none of its weights: a daemon serves the last four bytes of a checkpoint. Files in
$STAND_IN_SCRIPT steer it.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

SCRIPT = Path(os.environ.get("STAND_IN_SCRIPT", "/run/weightcache-caches"))


def _parse(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model", "--model-path")
    parser.add_argument("--tensor-parallel-size", "--tp", type=int, default=1)
    for flag in ("--nnodes", "--port"):
        parser.add_argument(flag, type=int)
    return parser.parse_known_args(words)[0]


def _note(kind):
    record = {"kind": kind, "pid": os.getpid(), "words": sys.argv[1:], "environment": dict(os.environ)}
    descriptor = os.open(SCRIPT / f"log-{os.getuid()}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    os.write(descriptor, f"{json.dumps(record)}\n".encode())
    os.close(descriptor)


def _wait_while(name):
    while (SCRIPT / name).exists():
        time.sleep(0.05)


def _http(host, port, answer):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            code, body = answer()
            self.send_response(code)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    threading.Thread(target=HTTPServer((host, port), Handler).serve_forever, daemon=True).start()


def _path(rank):
    return os.environ["SGLANG_WEIGHT_CACHE_SOCKET_TEMPLATE"].format(device_uuid=f"GPU-{rank}")


def _weights(model):
    return next(Path(model).glob("*.safetensors")).read_bytes()[-4:]


def rank(model, path):
    _note("rank")
    weights = _weights(model)
    _wait_while("hold-load")
    if (SCRIPT / "fail-load").exists():
        raise RuntimeError((SCRIPT / "fail-load").read_text())
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)  # fails on a stale socket, as SGLang does
    listener.listen()
    ready = os.environ["SGLANG_WEIGHT_CACHE_READY_TEMPLATE"].format(device_uuid=Path(path).stem)
    Path(ready).write_text(f"pid={os.getpid()}\nconfig=None\n")
    while True:
        with listener.accept()[0] as client:
            client.sendall(weights)


def daemon(words):
    """Worse than the real one: its ranks leave its group, and it stops none when another exits."""
    _note("daemon")
    given = _parse(words)
    count = given.tensor_parallel_size // (given.nnodes or 1)
    paths = [_path(index) for index in range(count)]
    ranks = [
        subprocess.Popen([sys.executable, __file__, given.model, path], start_new_session=True)
        for path in paths
    ]
    while not all(map(os.path.exists, paths)):
        if any(each.poll() for each in ranks):
            sys.exit(1)
        time.sleep(0.05)
    signal.pause()


def server(words):
    _note("engine")
    signal.signal(signal.SIGTERM, lambda *_: (_wait_while("hold-stop"), _note("stopped"), sys.exit()))
    given = _parse(words)
    _wait_while("hold-attach")
    answer = {"from": "disk", "uid": os.getuid(), "words": words}
    if "--weight-cache-mode=client" in words and os.path.exists(_path(0)):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(_path(0))
            answer |= {"from": "daemon", "weights": list(connection.recv(4))}
    answer.setdefault("weights", None)
    host = "0.0.0.0" if "--host" in words else "127.0.0.1"
    _http(host, given.port or 30000, lambda: (503 if (SCRIPT / "hold-warm-up").exists() else 200, answer))
    while True:
        signal.pause()


if __name__ == "__main__":
    rank(*sys.argv[1:])
