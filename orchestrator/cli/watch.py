"""The command that stays on a host."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from orchestrator.cli.options import Config, Results
from orchestrator.errors import UsageError


def watch(
    results: Results = "results",
    config: Config = None,
    root: Annotated[Path, Option(metavar="DIR", help="Where sys/, proc/ and dev/kmsg are.")] = Path("/"),
    listen: Annotated[
        str | None, Option(metavar="ADDRESS:PORT", help="Serve /metrics there. Without it, no port is opened.")
    ] = None,
) -> None:
    """Stay on this host, and follow its health beside any job."""
    from orchestrator.operate.watch.service import Service

    if not results:  # as an unset variable gives
        raise UsageError("--results is empty: name the dataset")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own pool adds 5 MB while a few rows are stored
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        Service(results, root.expanduser().resolve(), config and Path(os.path.expanduser(config))).run(listen)
