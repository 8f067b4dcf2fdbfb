"""ONNX's operators, a file for each family. `registry.py` says how a function is called."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
