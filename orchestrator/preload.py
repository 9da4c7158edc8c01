"""Hides a slow import behind a wait."""

import importlib
import threading


def import_meanwhile(module: str) -> None:
    """The thread is no daemon, since an interpreter that exits in the middle of an import may crash."""
    threading.Thread(target=importlib.import_module, args=(module,)).start()
