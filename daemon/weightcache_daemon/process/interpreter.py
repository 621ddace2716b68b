"""Keeps the working folder out of the imports of our own processes."""

import sys


def has_own_folder_first() -> bool:
    """Whether Python has put the script's or the working folder first on `sys.path`. -P and -I stop it."""
    return not getattr(sys.flags, "safe_path", sys.flags.isolated)


def module_command(module: str, *arguments: str) -> list[str]:
    """Like -m, but imports nothing from the working folder, which may be a download. -P needs Python 3.11."""
    code = (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    )
    return [sys.executable, "-c", code, *arguments]
