"""Puts WeightCache's packages last on sys.path, so that they shadow none of an image's own.

PYTHONPATH comes first on the path, so it names only this file's folder.
"""

import importlib
import os
import sys

_hook = os.path.dirname(os.path.abspath(__file__))
_root = os.path.dirname(_hook)


def _image_path() -> "list[str]":
    """The image's own PYTHONPATH, which the pod's has replaced. An init container saved it."""
    try:
        with open(os.environ["WEIGHTCACHE_IMAGE_PYTHONPATH"], "rb") as file:
            saved = os.fsdecode(file.read())
    except (KeyError, OSError):
        return []
    return [os.path.abspath(entry) for entry in saved.split(os.pathsep)] if saved else []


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
