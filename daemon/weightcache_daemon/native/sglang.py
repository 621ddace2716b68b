"""`python -m sglang.srt.weight_cache.daemon`, and `--weight-cache-mode client`."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from weightcache.caches import CacheDir
from weightcache.protocol import messages as pb
from weightcache.protocol.command_lines.dialects import TENSOR
from weightcache.protocol.status import ConditionType, Untuned, untuned
from weightcache_daemon.native.base import RENDEZVOUS_PORT, Engine, Start

_LONGEST_WAIT = 1 << 30


class Sglang(Engine):
    OLDEST = (0, 5, 23)
    DESCRIPTORS = (1, 0, 1)
    OWN_FLAGS = (
        "--weight-cache-",
        "--dist-init-",
        "--gpu-id",
        "--tp-rank",
        "--pp-rank",
        "--base-gpu-id",
        "--timeout",
    )
    TOKENIZER_FLAG = "--tokenizer-path"
    LONGEST_SOCKET_NAME = len(f"GPU-{'0' * 36}.sock")
    UNTUNED = untuned(
        Untuned.LEFT_TO_ENGINE, "SGLang's daemon does not autotune; each engine does as it starts"
    )
    CLEAN_UP = pb.Condition(
        type=ConditionType.WORKSPACE_RELEASED,
        reason=Untuned.LEFT_TO_ENGINE,
        message="SGLang's daemon has no warm-up or workspace clean-up; an engine's gate waits for its own",
    )

    def environment(self, caches: CacheDir | None) -> dict[str, str]:
        template = str(self.folder).replace("{", "{{").replace("}", "}}") + "/{device_uuid}"
        return {
            "SGLANG_WEIGHT_CACHE_SOCKET_TEMPLATE": f"{template}.sock",
            "SGLANG_WEIGHT_CACHE_READY_TEMPLATE": f"{template}.ready",
            **super().environment(caches),
        }

    def caches(self, compiled: Path) -> dict[str, Path]:
        return {"SGLANG_CACHE_DIR": compiled / "sglang"}

    def daemon_command(self, start: Start) -> list[str]:
        launch, seconds = self.launch, max(1, int(min(start.seconds, _LONGEST_WAIT)))
        host = f"[{start.leader_host}]" if ":" in start.leader_host else start.leader_host
        rendezvous = [
            f"--nnodes={launch.nodes}",
            f"--node-rank={launch.node_rank}",
            f"--dist-init-method=tcp://{host}:{RENDEZVOUS_PORT}",
        ]
        return [
            *(sys.executable, "-m", "sglang.srt.weight_cache.daemon", *self.model_flags),
            *self._spelt_out(),
            *["--weight-cache-transport=vmm_fd"] * (launch.transport == "vmm"),
            f"--timeout={seconds}",
            f"--weight-cache-timeout={seconds}",
            *rendezvous * (launch.nodes > 1),
        ]

    def client_flags(self, fallback: bool) -> list[str]:
        """It falls back only if there is no socket, and the launcher starts it only while there is one."""
        return ["--weight-cache-mode=client"]

    def serves(self) -> bool:
        """A ready file outlives a rank that is killed."""
        alive = sum(map(_names_a_live_process, self.folder.glob("*.ready")))
        return alive >= len(self.launch.gpus) and self.has_sockets()

    def _spelt_out(self) -> Iterator[str]:
        """The daemon would take `--tp 2` for `--tp-rank 2`, and start that rank alone."""
        for option in self.options.given:
            _, equals, value = option.words[0].partition("=")
            yield TENSOR + equals + value if option.flag == TENSOR else option.words[0]
            yield from option.words[1:]


def _names_a_live_process(ready_file: Path) -> bool:
    try:
        named = re.match(rb"pid=(\d+)\n", ready_file.read_bytes())
        stat = Path(f"/proc/{int(named[1])}/stat").read_bytes() if named else b") X"
    except OSError:
        return False
    return stat.rpartition(b")")[2].split()[0] not in (b"Z", b"X")
