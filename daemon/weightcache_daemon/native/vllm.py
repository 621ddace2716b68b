"""`vllm preload`, and `--load-format ipc_cache`."""

import asyncio
import hmac
import json
from importlib.util import find_spec
from pathlib import Path

from weightcache.caches import entries_in, key_of
from weightcache.protocol import messages as pb
from weightcache.protocol.command_lines.dialects import DATA, OFF, PIPELINE, TENSOR
from weightcache.protocol.command_lines.matching import cached_draft
from weightcache.protocol.status import ConditionType, Untuned, untuned
from weightcache_daemon.native.base import RENDEZVOUS_PORT, Engine, Start
from weightcache_daemon.probing import http_status

SEED_PORT = 7490  # and one more for each rank
_TABLES = "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"
_TUNE = "--enable-flashinfer-autotune"
_HOPPER = 90


class Vllm(Engine):
    OLDEST = (0, 33)
    DESCRIPTORS = (0, 35)
    OWN_FLAGS = (
        "--weight-cache-",
        "--seed-",
        "--master-",
        "--data-parallel-address",
        "--data-parallel-size-local",
        "--data-parallel-start-rank",
    )
    TOKENIZER_FLAG = "--tokenizer"
    LONGEST_SOCKET_NAME = len(f"vllm_weight_cache_{'0' * 32}_draft.sock")
    CLEAN_UP = pb.Condition(
        type=ConditionType.WORKSPACE_RELEASED,
        status=True,
        reason="DaemonCleanedUp",
        message="vLLM's daemon frees its workspaces and process groups before it reports ready",
    )

    def caches(self, compiled: Path) -> dict[str, Path]:
        """A folder of tables for these settings alone, so that a count of them means something."""
        key = key_of([self.model, self.launch.source.companions, list(self.launch.arguments)])
        return {_TABLES: compiled / "vllm-tables" / key}

    def daemon_command(self, start: Start) -> list[str]:
        return [
            *("vllm", "preload", *self.model_flags, *self.launch.arguments),
            *["--weight-cache-backend=vmm_ipc"] * (self.launch.transport == "vmm"),
            f"--weight-cache-socket-dir={self.folder}",
            "--weight-cache-health-host=127.0.0.1",
            f"--weight-cache-health-port={start.health_port}",
            *[_TUNE.replace("--", "--no-")] * (not start.autotune and not self._is_told_not_to_tune()),
            *self._rendezvous(start.leader_host),
            *self._seeding(start),
        ]

    def client_flags(self, fallback: bool) -> list[str]:
        extra = {"socket_dir": str(self.folder), "fallback": fallback}
        return ["--load-format=ipc_cache", f"--model-loader-extra-config={json.dumps(extra)}"]

    async def serves(self, start: Start) -> bool | None:
        code = await asyncio.to_thread(http_status, "127.0.0.1", start.health_port)
        return None if code is None else code == 200 and self.has_sockets()

    def skips_tuning(self, capability: int) -> pb.Condition | None:
        if self._is_told_not_to_tune():
            return untuned(Untuned.OFF, "the daemon's arguments turn autotuning off")
        if not find_spec("flashinfer"):
            return untuned(Untuned.NO_FLASHINFER, "the package flashinfer-python is not installed")
        if capability < _HOPPER:
            return untuned(Untuned.NOTHING_TO_TUNE, "vLLM autotunes only on Hopper and later GPUs")
        if cached_draft(self.options):
            message = "vLLM's daemon does not autotune beside a draft model; each engine does as it starts"
            return untuned(Untuned.LEFT_TO_ENGINE, message)
        return None

    def tuned_entries(self, environment: dict[str, str]) -> int:
        """In one table for each rank, or in FlashInfer's store of a file for each entry."""
        root = Path(environment[_TABLES])
        tables = map(entries_in, root.glob("*/autotune_configs*.json"))
        return max([*tables, sum(1 for _ in root.glob("**/entries/*.json"))])

    def _is_told_not_to_tune(self) -> bool:
        """By its own flag, or else by the kernels' config, or else by the lowest optimization level."""
        get = self.options.get
        if (flag := get(_TUNE)) is not None:
            return flag == OFF
        if (key := self.options.mapping("--kernel-config").get("enable_flashinfer_autotune")) is not None:
            return not key
        return get("-O0") is not None or "0" in (get("-O"), get("--optimization-level"))

    def _rendezvous(self, host: str) -> list[str]:
        launch, size = self.launch, self.options.size
        if launch.nodes == 1:
            return []
        flags = [f"--weight-cache-master-port={RENDEZVOUS_PORT}"]
        flags += [f"--data-parallel-address={host}"] * (size(DATA) > 1)
        if copies := len(launch.gpus) // (size(TENSOR) * size(PIPELINE)):
            first = copies * launch.node_rank
            return [*flags, f"--data-parallel-size-local={copies}", f"--data-parallel-start-rank={first}"]
        return [
            *flags,
            f"--nnodes={launch.nodes}",
            f"--node-rank={launch.node_rank}",
            f"--master-addr={host}",
        ]

    def _seeding(self, start: Start) -> list[str]:
        if not start.seed_token:
            return []
        # vLLM sends its token in the clear, so ours stays out of it.
        token = hmac.digest(start.seed_token, b"vllm", "sha256").hex()
        flags = [f"--seed-token={token}", "--seed-listen-host=0.0.0.0", f"--seed-listen-port={SEED_PORT}"]
        for host in start.seed_hosts[:1]:
            flags += [f"--seed-source-host={host}", f"--seed-source-port={SEED_PORT}"]
        return flags
