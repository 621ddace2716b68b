"""What `weightcache launch` does around any engine. A script that serves only /health stands in for one."""

import json
import signal
import socket
import sys

import pytest

from tests.support.processes import (
    CLI,
    assert_one_line_failure,
    cli,
    eventually,
    free_port,
    http_get,
)
from tests.support.runners import Logged
from weightcache.engines.health import accepts

STAND_IN = """
import http.server, json, os, pathlib, sys
print(json.dumps([sys.argv[1:], dict(os.environ)]), flush=True)

class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if pathlib.Path(__file__).with_name("warm").exists() else 503)
        self.end_headers()

if "--port" in sys.argv:
    http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Health).serve_forever()
"""


@pytest.fixture
def launch(tmp_path, socket_dir):
    (program := tmp_path / "sglang").write_text(f"#!{sys.executable}\n{STAND_IN}")
    program.chmod(0o755)
    ours, theirs = ["launch", "--socket-dir", socket_dir], ["--", program, "serve", "m"]
    return lambda own=(), *words: [*ours, *own, *theirs, *words]


def test_an_engine_gets_our_format_and_the_keepers_caches(launch, serve, assorted_file, cache_dir):
    serve(assorted_file).ready()
    words, environment = json.loads(cli(*launch((), "--weight-cache-mode", "client", "--tp=1")).stdout)
    assert words == ["serve", "m", "--tp=1", "--load-format=weightcache"]
    for name in ("SGLANG_CACHE_DIR", "TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"):
        assert environment[name].startswith(str(cache_dir))


def test_a_load_format_that_reads_other_files_is_a_miss_and_is_kept_by_a_fallback(
    launch, serve, assorted_file
):
    serve(assorted_file).ready()
    missed = cli(*launch((), "--load-format=gguf"))
    assert_one_line_failure(missed, "CacheMiss", "--load-format: wanted gguf, cached auto")
    for own, given, passed in [(["--fallback"], "gguf", "gguf"), ((), "fastsafetensors", "weightcache")]:
        words, _ = json.loads(cli(*launch(own, f"--load-format={given}")).stdout)
        assert words == ["serve", "m", f"--load-format={passed}"]


def test_another_models_url_is_a_miss_as_the_engine_would_load_it_by_itself(launch, serve, assorted_file):
    serve(assorted_file).ready()
    assert_one_line_failure(cli(*launch((), "--model-path=s3://a/b")), "CacheMiss", "wanted s3://a/b")


def test_with_no_keeper_it_gives_up_at_its_timeout_or_falls_back(launch):
    given_up = cli(*launch(["--timeout=0.2"]))
    assert (given_up.returncode, given_up.stdout, "no keeper answers" in given_up.stderr) == (1, "", True)
    fallen_back = cli(*launch(["--timeout=0.2", "--fallback"], "--load-format=weightcache"))
    assert json.loads(fallen_back.stdout)[0] == ["serve", "m"]


def test_a_command_that_cannot_attach_is_refused(launch, tmp_path):
    (config := tmp_path / "config.yaml").write_text("enable_eplb: true\n")
    for words, text in [
        (launch((), "--config", config), "does not support --enable-eplb"),
        (launch((), "--config", tmp_path / "absent.yaml"), "as a YAML mapping"),
        (["launch", "--", "python", "app.py"], "`vllm serve ...`"),
    ]:
        assert_one_line_failure(cli(*words), "InvalidSettings", text)


def test_a_waiting_launcher_stops_when_it_is_told_to(launch, socket_dir, tmp_path):
    silent = socket.create_server(str(socket_dir / "lease.sock"), family=socket.AF_UNIX)
    with silent, Logged([*CLI, *launch()], tmp_path / "log") as waiting, silent.accept()[0]:
        assert waiting.stop() == 128 + signal.SIGTERM  # by a handler, which PID 1 needs


def test_the_started_port_opens_only_after_the_engines_own_warm_up(launch, serve, assorted_file, tmp_path):
    serve(assorted_file).ready()
    port, started = free_port(), free_port()
    with Logged([*CLI, *launch([f"--started-port={started}"], "--port", port)], tmp_path / "log"):
        eventually(lambda: accepts("127.0.0.1", port))
        assert (http_get(f"127.0.0.1:{port}", "/health")[0], accepts("127.0.0.1", started)) == (503, False)
        (tmp_path / "warm").touch()
        eventually(lambda: accepts("127.0.0.1", started))
