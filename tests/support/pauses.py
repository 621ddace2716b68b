"""Holds a real builder still at a chosen function, so that a fault can strike exactly there."""

import os

from tests.support.processes import eventually

HOOK = """
import os, sys, time

def pause(frame, event, _):
    code = frame.f_code
    if event == {event!r} and code.co_name == {function!r} and code.co_filename.endswith({file!r}):
        sys.setprofile(None)
        open(os.path.join({folder!r}, f"{{os.getpid()}}.paused"), "w").close()
        while not os.path.exists(os.path.join({folder!r}, "go")):
            time.sleep(0.02)

def on_import(event, arguments):  # profiling every earlier import would be slow
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith({file!r}):
        sys.setprofile(pause)

if "weightcache_daemon.builder'" in " ".join(sys.orig_argv):
    sys.addaudithook(on_import)
"""


def python_path(*folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


class Pause:
    def __init__(self, folder, file, function, event="call"):
        self.folder = folder
        folder.mkdir()
        hook = HOOK.format(folder=str(folder), file=file, function=function, event=event)
        (folder / "sitecustomize.py").write_text(hook)
        self.env = {"PYTHONPATH": python_path(folder)}

    def reached(self, count=1):
        """The ids of the builders that wait there."""
        eventually(lambda: len(list(self.folder.glob("*.paused"))) >= count)
        return sorted(int(path.stem) for path in self.folder.glob("*.paused"))

    def resume(self):
        (self.folder / "go").touch()

    def rearm(self):
        for path in (*self.folder.glob("*.paused"), self.folder / "go"):
            path.unlink()
