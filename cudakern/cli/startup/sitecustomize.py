"""Python imports this as it starts in each child process of `run`, which puts it on PYTHONPATH.

It imports neither PyTorch nor cudakern until the child defines a class named like a folding layer.
"""

import importlib
import importlib.util
import json
import os
import re
import runpy
import sys
from types import ModuleType
from typing import Any

_FOLDER = os.path.dirname(__file__)
_SETTINGS = json.loads(os.environ.get("CUDAKERN_RUN", "{}"))


def _wait_for_a_layer(module: ModuleType) -> None:
    def init_subclass(kind: Any, /, **kwargs: Any) -> None:
        is_ours = kind.__module__.startswith("cudakern.")
        is_named = any(re.search(_SETTINGS["names"], x.__name__, re.I) for x in kind.__mro__)
        if is_named and not is_ours and importlib.util.find_spec("cudakern"):
            from cudakern.cli.summary import Summary  # noqa: PLC0415 (slow)

            Summary(*_SETTINGS["summary"]).watch()  # which replaces this function
            module.Module.__init_subclass__.__func__(kind, **kwargs)
        else:
            super(module.Module, kind).__init_subclass__(**kwargs)

    module.Module.__init_subclass__ = classmethod(init_subclass)


if _SETTINGS.get("prefix") == os.path.realpath(sys.prefix):  # else it is another installation
    # By its path, since importing any module of the package imports PyTorch.
    _after_import = runpy.run_path(f"{_FOLDER}/../../dispatch/after_import.py")["after_import"]
    _after_import("torch.nn.modules.module", _wait_for_a_layer)

# The sitecustomize that this one hides takes its place. If there is none, Python ignores the error.
sys.path[:] = [each for each in sys.path if each != _FOLDER]
del sys.modules[__name__]
importlib.import_module(__name__)
