"""Each suite has `run()`, which returns its figures, and `table(figures)`, which words them as Markdown paragraphs."""

import importlib
import pkgutil
from types import ModuleType

SUITES = tuple(module.name for module in pkgutil.iter_modules(__path__))


def suite(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
