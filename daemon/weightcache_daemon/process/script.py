"""The engine's script or module, run as Python itself would."""

import builtins
import logging
import os
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from importlib.util import find_spec
from pathlib import Path
from pkgutil import get_importer, iter_modules
from types import ModuleType

from weightcache.errors import SettingsError
from weightcache_daemon.process.interpreter import has_own_folder_first

log = logging.getLogger(__name__)

_USAGE = "after `--` give SCRIPT or `-m MODULE` and its arguments, with no `python` before them"


@dataclass(frozen=True)
class Script:
    target: str
    module: str | None  # None for a plain file
    arguments: Sequence[str]

    @classmethod
    def locate(cls, words: Sequence[str]) -> "Script":
        """Also puts its folder first on `sys.path`, so that its own modules can be preloaded."""
        if not words or list(words) == ["-m"]:
            raise SettingsError(f"there is nothing to run; {_USAGE}")
        if words[0] == "-m":
            _put_first(os.getcwd())
            package = words[1].partition(".")[0]  # looking any deeper would import it
            if not (package and find_spec(package)):
                raise SettingsError(f"there is no module {words[1]!r}; {_USAGE}")
            return cls("-m", words[1], words[2:])
        if not os.path.exists(words[0]) or _is_program(words[0]):
            raise SettingsError(f"there is no Python script {words[0]!r}; {_USAGE}")
        if get_importer(words[0]):  # a folder or a zip file
            _put_first(os.path.abspath(words[0]), always=True)
            return cls(words[0], "__main__", words[1:])
        _put_first(os.path.dirname(os.path.realpath(words[0])))
        return cls(words[0], None, words[1:])

    def run(self) -> int:
        sys.argv[:] = [self.target, *self.arguments]
        # runpy's public functions drop the module on return, while its threads and open files still need it.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        try:
            if self.module:
                runpy._run_module_as_main(self.module, self.target == "-m")  # type: ignore[attr-defined]
            elif self.target.endswith(".pyc"):
                main.__file__ = os.path.abspath(self.target)
                main.__loader__ = SourcelessFileLoader("__main__", main.__file__)
                main.__loader__.exec_module(main)
            else:
                path = main.__file__ = os.path.abspath(self.target)
                main.__loader__ = SourceFileLoader("__main__", path)
                exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            return 1
        return 0


def _put_first(folder: str, always: bool = False) -> None:
    """In place of the folder that Python put there for our own command, unless told to put none."""
    if has_own_folder_first():
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)
    else:
        return
    for name in {each.name for each in iter_modules([folder])} - {"__main__"}:
        taken = getattr(sys.modules.get(name), "__file__", None)
        if taken and not Path(taken).is_relative_to(folder):
            log.warning("`import %s` will give %s, which is loaded, not the one in %s", name, taken, folder)


def _is_program(path: str) -> bool:
    if os.path.isdir(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError as error:
        raise SettingsError(f"cannot read {path!r}: {error.strerror}; check its permissions") from None
