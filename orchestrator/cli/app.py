"""The command line as a whole, and its exit status."""

import gc
import itertools
import os
import sys
import traceback
from typing import Annotated

import typer

import orchestrator
from orchestrator.api import LATEST
from orchestrator.cli import check, diagnose, hardware, importing, judging, operating, repair, run, stored, watch
from orchestrator.errors import UsageError
from orchestrator.worker.bytecode import keep_bytecode

app = typer.Typer(
    help="Fleetmark finds the slow, wrong and missing devices in a fleet of GPUs, TPUs and CPUs.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (
    run.run,
    check.check,
    watch.watch,
    hardware.devices,
    hardware.peaks,
    stored.runs,
    judging.audit,
    operating.status,
    operating.ack,
    operating.resolve,
    operating.accept,
    repair.repair,
    diagnose.diagnose,
    judging.compare,
    stored.query,
    stored.compact,
    judging.report,
):
    app.command()(command)
app.command("import")(importing.import_files)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"fleetmark {orchestrator.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def start(name: str = "fleetmark") -> None:
    """The program."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if sys.argv[1:2] == ["run"]:  # the others are short, and `check` must not depend on a home folder
        keep_bytecode()
    else:  # NumPy would start a thread for each core, which only spins
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000, 100)  # imports and a fleet's verdicts make many objects, and little garbage
    status = main(sys.argv[1:], name)
    gc.freeze()  # spares the interpreter a search of all that pandas has made, on its way out
    sys.exit(status)


def main(arguments: list[str], name: str = "python -m orchestrator") -> int:
    try:
        app(_with_resume_value(arguments), prog_name=name)
    except SystemExit as ending:
        return int(ending.code or 0)
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
    except Exception:  # Python would exit with 1, which says that a device failed
        traceback.print_exc()
    return 2


def _with_resume_value(arguments: list[str]) -> list[str]:
    """typer has no option whose value may be left out."""
    return [
        f"--resume={LATEST}" if argument == "--resume" and following.startswith("-") else argument
        for argument, following in itertools.pairwise([*arguments, "-"])
    ]
