"""The chart as users get it."""

import subprocess
from pathlib import Path

from tools.sandbox import ROOT, programs

SOURCE = ROOT / "charts/weightcache"


def package(folder: Path) -> Path:
    """The archive that `helm package` makes in this empty folder."""
    command = [programs.find("helm"), "package", str(SOURCE), f"--destination={folder}"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    (archive,) = folder.iterdir()
    return archive
