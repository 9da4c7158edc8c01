"""The command that stays on a host."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from orchestrator.cli.options import Config, Results, Root


def watch(
    results: Results = "results",
    config: Config = None,
    root: Root = Path("/"),
    listen: Annotated[
        str | None, Option(metavar="ADDRESS:PORT", help="Serve /metrics there. Without it, no port is opened.")
    ] = None,
) -> None:
    """Stay on this host, and follow its health beside any job."""
    from orchestrator.operate.watch.service import Service

    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own pool adds 5 MB while a few rows are stored
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        Service(results, root.expanduser().resolve(), config).run(listen)
