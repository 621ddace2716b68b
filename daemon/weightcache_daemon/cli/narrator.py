"""What `serve` prints: one line for each stage that takes time or ends the wait."""

from weightcache.engines.registry import SERVERS
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import Stage, format_bytes, printable, served_bytes
from weightcache_daemon.cli.progress import ProgressBar


class Narrator:
    def __init__(self, bar: ProgressBar, folder: SocketDir) -> None:
        self._bar = bar
        self._folder = folder
        self._stage: str = Stage.STARTING

    def show(self, status: pb.Status) -> None:
        self._bar.update(status)
        if status.stage != self._stage and (line := self._line(status)):
            print(printable(line), flush=True)
        self._stage = status.stage

    def _line(self, status: pb.Status) -> str | None:
        config = status.config
        match status.stage:
            case Stage.DOWNLOADING:
                return "Fetching the model"
            case Stage.VERIFYING:
                return "Checking the weights that an engine still holds"
            case Stage.CHECKING:
                return "Comparing the files with the hub's checksums"
            case Stage.GATHERING:
                return "Waiting for the other nodes"
            case Stage.PLACING:
                return "Measuring the warm-up, to place the components whose tier is auto"
            case Stage.TUNING:
                return "Compiling and tuning" if config.engine in SERVERS else "Tuning FlashInfer's kernels"
            case Stage.PROVING:
                return "Starting the engine again, attached, to prove that it is the same model"
            case Stage.WARMING:
                return "Running the warm-up function"
            case Stage.RELEASED:
                return "An engine has copied the weights and released them"
            case Stage.READY:
                size = format_bytes(served_bytes(status))
                took = sum(each.seconds for each in status.stage_times)
                return f"Ready after {took:.1f} s: {size} shared by {config.transport} at {self._folder.path}"
            case Stage.DRAINING:
                return f"Stopping, with {status.leases} leases open"
        return None
