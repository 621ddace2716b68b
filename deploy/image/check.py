"""Run in a built image with `python3 -S`: fails unless the packages for other pods suit its architecture."""

import importlib
import sys
from pathlib import Path

ROOT = Path("/opt/weightcache")
COMPILED = ["grpc", "xxhash", "google._upb._message", "cuda.bindings.driver", "google_crc32c.cext"]
OF_KEEPERS = ["botocore.session", "google.auth.crypt.rsa", "hf_xet", "huggingface_hub.hf_api"]
OURS = ["weightcache", "weightcache_daemon.cli.main"]


def machine_of(binary: Path) -> bytes:
    """The field e_machine of an ELF header."""
    with binary.open("rb") as file:
        return file.read(20)[18:]


def main() -> None:
    libraries = [each for each in ROOT.rglob("*.so*") if each.is_file()]
    if foreign := [each for each in libraries if machine_of(each) != machine_of(Path(sys.executable))]:
        sys.exit(f"{foreign[0]} is for another architecture")
    # With -S, nothing that is installed for the operator can stand in for one of these.
    sys.path.insert(0, str(ROOT / "packages/hook"))
    for name in ("sitecustomize", *COMPILED, *OURS):
        importlib.import_module(name)
    sys.path.append(str(ROOT / "hub"))
    for name in OF_KEEPERS:
        importlib.import_module(name)
    print(f"{len(libraries)} libraries suit this machine, and the packages for this Python load")


if __name__ == "__main__":
    main()
