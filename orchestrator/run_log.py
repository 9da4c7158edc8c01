"""Keeps the libraries' noise off the screen, and in a log file."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from orchestrator.results.dataset import Dataset
from orchestrator.results.manifest import record_path


def log_path(name: str, dataset: Dataset | None = None) -> Path:
    """Beside the run's record where the dataset is a folder, and otherwise among the temporary files."""
    if dataset and dataset.is_local:
        return Path(dataset.root, record_path(name, ".log"))
    return Path(tempfile.gettempdir(), f"fleetmark-{name}.log")


@contextlib.contextmanager
def noise_to(path: Path) -> Iterator[None]:
    """Redirects the file descriptors themselves, since Ray's native code writes to them."""
    sys.stdout.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with path.open("ab") as log:
        for descriptor in saved:
            os.dup2(log.fileno(), descriptor)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", stream=sys.stderr)
    logging.getLogger("orchestrator").setLevel(logging.INFO)
    try:
        yield
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):  # the disk may be full
                stream.flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
