"""The engine, as a builder runs it."""

import json
import os
import threading
from collections.abc import Mapping
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any

from weightcache.engines.base import Launch
from weightcache.engines.health import UnixConnection, is_healthy
from weightcache_daemon.builder.engine.complaints import LONGEST_LINE, Complaints
from weightcache_daemon.errors import BuilderError
from weightcache_daemon.process import system, tree
from weightcache_daemon.process.spawning import spawn_piped

_LAST_WORDS_SECONDS = 5.0


class EngineServer:
    """It stays in the builder's process group, and so ends with the builder."""

    def __init__(self, title: str, launch: Launch, address: Path) -> None:
        self._title = title
        self._address = address
        self._complaints = Complaints()
        address.unlink(missing_ok=True)
        self._process = spawn_piped(launch.words, launch.environment)
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def is_healthy(self) -> bool:
        return is_healthy(UnixConnection(str(self._address)))

    def check_running(self) -> None:
        if (code := self._process.poll()) is not None:
            raise self._error(f"exited with status {system.shell_status(code)}")

    def post(self, path: str, body: Mapping[str, Any] | None, headers: Mapping[str, str]) -> Any:
        try:
            with closing(UnixConnection(str(self._address), timeout=None)) as connection:
                method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
                connection.request(method, path, content, {"Content-Type": "application/json", **headers})
                reply = connection.getresponse()
                status, content = reply.status, reply.read()
        except (OSError, HTTPException) as error:
            raise self._error(f"did not answer a request ({error})") from None
        if status not in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
            raise self._error(f"answered a request with {status} {content[:300].decode(errors='replace')}")
        return json.loads(content) if status == HTTPStatus.OK else None

    def stop(self) -> None:
        """Returns once its GPU memory is free."""
        self._process.kill()
        self._process.wait()
        tree.kill_children()
        self._relay.join(_LAST_WORDS_SECONDS)

    def _error(self, what: str) -> BuilderError:
        self.stop()
        return BuilderError(f"{self._title} {what}: {self._complaints}", reason=self._complaints.reason)

    def _relay_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            while data := os.read(output.fileno(), LONGEST_LINE):
                self._complaints.relay(data)
