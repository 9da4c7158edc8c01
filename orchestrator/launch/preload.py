"""Hides a slow import behind a wait."""

import importlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def importing_meanwhile(*modules: str) -> Iterator[None]:
    """The block's end waits for the import, which must not outlast the program."""
    with ThreadPoolExecutor(1) as pool:
        for module in modules:
            pool.submit(importlib.import_module, module)
        yield
