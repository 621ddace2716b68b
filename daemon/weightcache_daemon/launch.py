"""The command line for another process of ours."""

import sys


def module_command(module: str, *arguments: str) -> list[str]:
    """Like -m, but imports nothing from the working folder, which may be a download. -P needs Python 3.11."""
    code = (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    )
    return [sys.executable, "-c", code, *arguments]
