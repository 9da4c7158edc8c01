"""Calls the command line in a fork of a process that has imported it already, which spares each call a second."""

import gc
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(f"orchestrator.{name}" for name in ("cli.app", "cli.verdicts", "plan.build", "store.parquet", "store.sql")),
        *(f"orchestrator.state.{name}" for name in ("accepting", "compacting", "deciding", "dossier", "tables")),
        *(f"orchestrator.report.{name}" for name in ("checked", "device_page", "page", "prometheus", "run", "status")),
        *("orchestrator.host_check.host_incidents", "orchestrator.compare.stored", "orchestrator.imports.store"),
        __name__,
    ]
)


def call(arguments, folder, env):
    """The exit status, standard output and standard error."""
    with tempfile.TemporaryDirectory() as outputs:
        process = _CONTEXT.Process(target=_main, args=(arguments, folder, env, outputs))
        process.start()
        process.join(400)
        process.kill()
        return process.exitcode, *(Path(outputs, name).read_text() for name in "12")


def _main(arguments, folder, env, outputs):
    from orchestrator.cli.app import start

    gc.freeze()  # a collection would copy every page that is shared with the server
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    for number in (1, 2):
        os.dup2(os.open(Path(outputs, str(number)), os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["orchestrator", *arguments]
    start("python -m orchestrator")
