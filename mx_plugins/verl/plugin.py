"""The `verl.plugins` entry point, which registers the checkpoint engine once a process imports verl's own.

verl loads its plugins in the middle of `import verl`. Importing its registry then would cost every process seconds, and
would settle the hardware platform before the plugins that add one are loaded.
"""

import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

logger = logging.getLogger(__name__)

_REGISTRY = "verl.checkpoint_engine"


def _register() -> None:
    try:
        import_module("mx_plugins.verl.engine")
    except Exception:  # Jobs that use another backend must go on.
        logger.warning("verl's checkpoint engine mx_plugins is not available", exc_info=True)


class _AfterRegistry:
    """An import finder that changes one thing: `_register` runs after the registry's package."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _REGISTRY else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register()

        loader.exec_module = execute_and_register
        return spec


if _REGISTRY in sys.modules:  # Another plugin has imported it.
    _register()
else:
    sys.meta_path.insert(0, _AfterRegistry())
