"""A scripted stand-in for vLLM and SGLang, which need a GPU. It needs only the standard library.

It has their processes, sockets, ready files and health, as tests/engines/wheels finds them in the
wheels, and none of their weights: a daemon serves the last four bytes of a checkpoint. Files in
$STAND_IN_SCRIPT steer it.
"""

import argparse
import hashlib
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


def vllm_socket(gpu):
    return f"vllm_weight_cache_{hashlib.md5(gpu.encode()).hexdigest()}.sock"


def _parse(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model", "--model-path")
    parser.add_argument("--tensor-parallel-size", "--tp", "-tp", type=int, default=1)
    for flag in ("--nnodes", "--port", "--weight-cache-health-port"):
        parser.add_argument(flag, type=int)
    for flag in ("--weight-cache-socket-dir", "--model-loader-extra-config"):
        parser.add_argument(flag)
    return parser.parse_known_args(words if words[0].startswith("-") else ["--model", *words])[0]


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


def _path(engine, folder, rank):
    if engine == "vllm":
        return os.path.join(folder, vllm_socket(f"GPU-{rank}"))
    return os.environ["SGLANG_WEIGHT_CACHE_SOCKET_TEMPLATE"].format(device_uuid=f"GPU-{rank}")


def _weights(model):
    return next(Path(model).glob("*.safetensors")).read_bytes()[-4:]


def rank(engine, model, path):
    _note("rank")
    weights = _weights(model)
    _wait_while("hold-load")
    if (SCRIPT / "fail-load").exists():
        raise RuntimeError((SCRIPT / "fail-load").read_text())
    if engine == "vllm" and (SCRIPT / "tune").exists():
        table = Path(os.environ["VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"], "hash/autotune_configs_dp0_rank0.json")
        table.parent.mkdir(parents=True, exist_ok=True)
        table.write_text((SCRIPT / "tune").read_text())
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)  # fails on a stale socket, as SGLang does
    listener.listen()
    if engine == "sglang":
        ready = os.environ["SGLANG_WEIGHT_CACHE_READY_TEMPLATE"].format(device_uuid=Path(path).stem)
        Path(ready).write_text(f"pid={os.getpid()}\nconfig=None\n")
    while True:
        with listener.accept()[0] as client:
            client.sendall(weights)


def daemon(engine, words):
    """Worse than the real ones: its ranks leave its group, and it stops none when another exits."""
    _note("daemon")
    given = _parse(words)
    count = given.tensor_parallel_size // (given.nnodes or 1)
    paths = [_path(engine, given.weight_cache_socket_dir, index) for index in range(count)]
    ranks = [
        subprocess.Popen([sys.executable, __file__, engine, given.model, path], start_new_session=True)
        for path in paths
    ]
    has_loaded = threading.Event()
    if engine == "vllm":

        def health():
            return 200 if has_loaded.is_set() and all(each.poll() is None for each in ranks) else 503, None

        _http("127.0.0.1", given.weight_cache_health_port, health)
    while not all(map(os.path.exists, paths)):
        if any(each.poll() for each in ranks):
            sys.exit(1)
        time.sleep(0.05)
    has_loaded.set()
    signal.pause()


def server(engine, words):
    _note("engine")
    signal.signal(signal.SIGTERM, lambda *_: (_wait_while("hold-stop"), _note("stopped"), sys.exit()))
    given = _parse(words)
    _wait_while("hold-attach")
    answer = {"from": "disk", "uid": os.getuid(), "words": words}
    extra = json.loads(given.model_loader_extra_config or "{}")
    if "--load-format=ipc_cache" in words or "--weight-cache-mode=client" in words:
        path = _path(engine, extra.get("socket_dir"), 0)
        if os.path.exists(path) or not extra.get("fallback", True):
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(path)
                answer |= {"from": "daemon", "weights": list(connection.recv(4))}
    answer.setdefault("weights", None)
    host = "0.0.0.0" if "--host" in words else "127.0.0.1"
    _http(host, given.port or 8000, lambda: (503 if (SCRIPT / "hold-warm-up").exists() else 200, answer))
    while True:
        signal.pause()


if __name__ == "__main__":
    rank(*sys.argv[1:])
