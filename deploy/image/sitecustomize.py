"""Puts WeightCache's packages last on sys.path, so that they shadow none of an image's own.

PYTHONPATH comes first on the path, so it names only this file's folder.
"""

import importlib
import os
import sys

_hook = os.path.dirname(os.path.abspath(__file__))
_root = os.path.dirname(_hook)
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _hook]
sys.path += [os.path.join(_root, "common"), os.path.join(_root, "python{}.{}".format(*sys.version_info))]

# This file hides the image's own sitecustomize, so run that one in its place.
_this = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ImportError as error:
    sys.modules[__name__] = _this
    if error.name != __name__:
        raise
