"""A small engine: GET /generate?prompt=TEXT answers with 32 greedy tokens."""

import argparse
import json
import signal
import socket
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

import transformers.models.llama.modeling_llama  # now, so that the load's time holds no import
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightcache

PROMPT = "The capital of France is"
NEW_TOKENS = 32


class Engine:
    def __init__(self, name: str, from_disk: bool) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
        start = time.perf_counter()
        if from_disk:
            self.model: Any = AutoModelForCausalLM.from_pretrained(name)
        else:
            self.model = weightcache.from_pretrained(AutoModelForCausalLM, name)
        self.load_seconds = time.perf_counter() - start

    def generate(self, prompt: str) -> dict[str, Any]:
        inputs = self.tokenizer(prompt, return_tensors="pt").to(self.model.device)
        output = self.model.generate(
            **inputs, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
        )[0]
        cache = weightcache.attachment_of(self.model)
        weights = list(self.model.parameters())
        return {
            "text": self.tokenizer.decode(output),
            "tokens": output[-NEW_TOKENS:].tolist(),
            "load_seconds": self.load_seconds,
            "weights": len(weights),
            "shared_weights": sum(map(cache.holds, weights)) if cache else 0,
        }


def serve(engine: Engine, address: tuple[str, int]) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            if url.path != "/generate":
                self.send_error(404)
                return
            body = json.dumps(engine.generate(parse_qs(url.query).get("prompt", [PROMPT])[0])).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

    class Server(HTTPServer):
        # With no host it serves IPv6 too, where the machine has that.
        has_ipv6 = ":" in address[0] or (not address[0] and socket.has_dualstack_ipv6())
        address_family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
        request_queue_size = 1024  # probes queue up behind a long answer, and fail once this is full

    server = Server(address, Handler)
    print(f"listening on port {server.server_port}", flush=True)
    server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--host", default="")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--baseline", action="store_true", help="load from disk, print one answer and exit")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # PID 1 has no default action
    transformers.logging.disable_progress_bar()
    engine = Engine(arguments.model, from_disk=arguments.baseline)
    if arguments.baseline:
        print(json.dumps(engine.generate(PROMPT)))
    else:
        serve(engine, (arguments.host, arguments.port))


if __name__ == "__main__":
    main()
