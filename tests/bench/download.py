"""Times a download from an S3 server on loopback, beside rclone's. Both include a check and a sync."""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.processes import python
from tests.support.store import store_in, without_cloud
from tools.sandbox import programs

OURS = """
    import pathlib, sys
    from weightcache_daemon.builder.sources.stores.snapshot import snapshot_of
    from weightcache_daemon.settings import Settings
    snapshot_of(Settings("s3://models/model"), False, pathlib.Path(sys.argv[1]), lambda **news: None)
"""


def cpu_seconds():
    """Of the children that have ended. On a busy machine these are steadier than the clock."""
    return os.times().children_user + os.times().children_system


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=4)
    parser.add_argument("--mebibytes", type=int, default=1024, help="of each file")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rest", type=float, default=20, help="seconds before each download")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, store_in(Path(scratch)) as store:
        source, target = Path(scratch, "source"), Path(scratch, "target")
        source.mkdir()
        for number in range(arguments.files):
            (source / f"{number}.safetensors").write_bytes(os.urandom(arguments.mebibytes << 20))
        # rclone uploads, since it checks only those multipart objects in which it has noted an MD5.
        rclone = [programs.find("rclone"), "copy", "--config=", "--s3-provider=Minio", "--s3-env-auth"]
        rclone.append(f"--s3-endpoint=http://{store.address}")
        env = without_cloud() | store.env
        subprocess.run([*rclone, source, ":s3:models/model"], env=env, check=True)
        shutil.rmtree(source)
        commands = {"weightcache": python(OURS, target), "rclone": [*rclone, ":s3:models/model", target]}
        seconds = {name: [] for name in commands}
        work = {name: [] for name in commands}
        for _ in range(arguments.rounds):
            for name, command in commands.items():
                os.sync()
                # A virtual machine gives freed memory back to its host, and pays to touch it again.
                # With no rest, a download inherits whatever pages the one before it has paid for.
                time.sleep(arguments.rest)
                start, worked = time.monotonic(), cpu_seconds()
                subprocess.run(command, env=env, check=True)
                os.sync()
                seconds[name].append(time.monotonic() - start)
                work[name].append(cpu_seconds() - worked)
                shutil.rmtree(target)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    for name, each in seconds.items():
        speed = arguments.files * arguments.mebibytes / medians[name]
        print(f"{name}: {speed:.0f} MiB/s, the median of {', '.join(f'{at:.1f}' for at in each)} s")
        print(f"{name}: a median of {statistics.median(work[name]):.1f} CPU seconds")
    print(f"speed beside rclone's: {medians['rclone'] / medians['weightcache']:.2f}")


if __name__ == "__main__":
    main()
