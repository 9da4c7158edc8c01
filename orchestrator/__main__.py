"""`python -m orchestrator`."""

import gc
import os
import sys

# `python -m` puts the current folder first on the path, where a user's own tasks.py would hide our package.
if os.getcwd() != os.path.dirname(os.path.dirname(os.path.abspath(__file__))) and sys.path[0] == os.getcwd():
    del sys.path[0]

from orchestrator.cli.app import main

sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
status = main(sys.argv[1:])
gc.freeze()  # spares the interpreter a search of all that pandas has made, on its way out
sys.exit(status)
