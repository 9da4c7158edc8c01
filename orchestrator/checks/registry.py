"""Finds the built-in checks. Importing them also completes the table of causes."""

import functools
import importlib
import pkgutil
from pathlib import Path

from orchestrator.checks.facts import Check

_NO_SUBJECTS = ("family", "judging", "reading", "registry")  # these use the checks


@functools.cache
def built_in() -> list[Check]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f"{__package__}.{name}") for name in names if name not in _NO_SUBJECTS]
    return sorted((module.CHECK for module in modules if hasattr(module, "CHECK")), key=lambda check: check.position)
