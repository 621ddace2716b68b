"""Prints the webhook's answer for a labelled pod, while it stands in for an API server that has nothing."""

import json
import ssl
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer


class Empty(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b'{"message": "not found"}')


pod = {
    "metadata": {"name": "engine", "labels": {"weightcache.io/cache": "llama"}},
    "spec": {"containers": [{"name": "engine", "image": "engine:1"}]},
}
review = json.dumps({"request": {"uid": "1", "namespace": "default", "object": pod}}).encode()
threading.Thread(target=HTTPServer(("127.0.0.1", 6443), Empty).serve_forever, daemon=True).start()
trust = ssl.create_default_context(cafile=sys.argv[1])
print(urllib.request.urlopen("https://127.0.0.1:10250/inject", review, context=trust).read().decode())
