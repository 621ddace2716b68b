"""Puts WeightCache's packages last on sys.path, so that they shadow none of an image's own.

PYTHONPATH comes first on the path, so it names only this file's folder.
Where admission could not see the engine's command, this also hands that command to the launcher.
"""

import importlib
import os
import sys

_hook = os.path.dirname(os.path.abspath(__file__))
_root = os.path.dirname(_hook)


def _image_path() -> "list[str]":
    """The image's own PYTHONPATH, which the pod's has replaced. An init container or admission saved it."""
    try:
        with open(os.environ["WEIGHTCACHE_IMAGE_PYTHONPATH"], "rb") as file:
            saved = os.fsdecode(file.read())
    except (KeyError, OSError):
        # This text stays unless an `envFrom` has overridden the image's path.
        is_wanted = "$(PYTHONPATH)" in os.environ.get("PYTHONPATH", "")
        saved = os.environ.get("WEIGHTCACHE_USUAL_PYTHONPATH", "") if is_wanted else ""
    return [os.path.abspath(entry) for entry in saved.split(os.pathsep)] if saved else []


def _intercept(orders: str) -> None:
    """`starts` are the engine's commands, as the two words after Python's own name and switches."""
    import json

    plan, words = json.loads(orders), sys.orig_argv[1:]
    while words and words[0].startswith("-") and words[0] not in ("-m", "-c"):
        words = words[1:]
    is_engine = words and [os.path.basename(words[0]), *words[1:2]] in plan["starts"]
    if is_engine and not any(word.partition("=")[0] in ("-h", "--help") for word in words):
        command = [sys.executable, *words] if words[0] == "-m" else words
        os.execv(sys.executable, [sys.executable, *plan["through"].split(), *command])


if "WEIGHTCACHE_INTERCEPT" in os.environ and hasattr(sys, "orig_argv"):
    _intercept(os.environ["WEIGHTCACHE_INTERCEPT"])

sys.path[:] = [
    kept for entry in sys.path for kept in (_image_path() if os.path.abspath(entry) == _hook else [entry])
]
_ours = (os.path.join(_root, name) for name in ("common", "python{}.{}".format(*sys.version_info), "hub"))
sys.path += filter(os.path.isdir, _ours)

# This file hides the image's own sitecustomize, so run that one in its place.
_this = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ImportError as error:
    sys.modules[__name__] = _this
    if error.name != __name__:
        raise
