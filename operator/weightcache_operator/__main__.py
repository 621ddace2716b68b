"""`weightcache-operator`, which pip installs whichever extras are chosen."""

import os
import sys
from collections.abc import Sequence


def main(words: Sequence[str] | None = None) -> None:
    if sys.version_info < (3, 11):
        sys.exit("weightcache-operator: this needs Python 3.11 or newer; install it with one of those")
    if os.path.expanduser("~") == "~":  # the Kubernetes client cannot be imported with no home
        os.environ["HOME"] = "/"
    try:
        from weightcache_operator import cli
    except ModuleNotFoundError as error:
        sys.exit(f"weightcache-operator: {error}; install weightcache with its extra [operator]")
    cli.main(words)


if __name__ == "__main__":
    main()
