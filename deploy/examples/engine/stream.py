"""A streaming engine for `weightcache run`: GET /generate?prompt=TEXT&tokens=N gives a JSON line a token."""

import argparse
import inspect
import json
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "The capital of France is"
MAX_TOKENS = 1024


class Engine:
    def __init__(self, name: str, from_disk: bool) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
        if from_disk:
            device = "cuda" if torch.cuda.is_available() else None  # naming one needs accelerate
            self.model: Any = AutoModelForCausalLM.from_pretrained(name, device_map=device)
        else:
            import weightcache  # here, since --from-disk runs where it is not installed

            self.model = weightcache.from_pretrained(AutoModelForCausalLM, name)
        parameters = inspect.signature(self.model.forward).parameters  # they vary with transformers' release
        self.cache_argument = "cache" if "cache" in parameters else "past_key_values"

    def generate(self, prompt: str, count: int) -> Iterator[int]:
        tokens = self.tokenizer(prompt).input_ids
        past = {self.cache_argument: transformers.DynamicCache(config=self.model.config)}
        for _ in range(count):
            with torch.inference_mode():
                given = torch.tensor([tokens], device=self.model.device)
                output = self.model(given, **past, use_cache=True, logits_to_keep=1)
            tokens = [int(output.logits[0, -1].argmax())]
            yield tokens[0]


def handler_for(engine: Engine) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 30  # a silent client must not hold the engine
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            url = urlsplit(self.path)
            query = {name: values[0] for name, values in parse_qs(url.query).items()}
            count = query.get("tokens", "32")
            if url.path != "/generate":
                self.send_error(404)
            elif not (count.isdecimal() and len(count) < 10 and int(count) <= MAX_TOKENS):
                self.send_error(400, f"tokens must be a number up to {MAX_TOKENS}")
            else:
                with suppress(ConnectionError):
                    self.stream(query.get("prompt", PROMPT), int(count))

        def stream(self, prompt: str, count: int) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "application/x-ndjson")
            self.send_header("Engine-Pid", str(os.getpid()))
            self.end_headers()
            for token in engine.generate(prompt, count):
                line = json.dumps({"token": token, "text": engine.tokenizer.decode(token)})
                self.wfile.write(f"{line}\n".encode())

    return Handler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--host", default="")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--warm-up", action="store_true", help="generate once before serving, for a standby")
    parser.add_argument("--from-disk", action="store_true", help="do without the cache, to compare")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    transformers.logging.disable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(False)  # its start would delay the first token
    engine = Engine(arguments.model, arguments.from_disk)
    if arguments.warm_up:
        list(engine.generate(PROMPT, 2))
        print(f"engine {os.getpid()} is warm", flush=True)

    server = HTTPServer((arguments.host, arguments.port), handler_for(engine), bind_and_activate=False)
    server.socket.close()
    if arguments.from_disk:
        server.socket = socket.create_server((arguments.host, arguments.port))
    else:
        import weightcache

        weightcache.await_turn(early=True)  # it needs nothing that the last engine held
        server.socket = weightcache.listen(arguments.host, arguments.port)
    print(f"engine {os.getpid()} serves on port {server.socket.getsockname()[1]}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
