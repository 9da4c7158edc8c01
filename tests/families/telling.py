"""A program that tells how it was started, and ends as its job says."""

import os
import signal
import sys

from orchestrator.worker.processes import attach, await_turn

if __name__ == "__main__":
    job, send = attach()
    send({"has_torch": "torch" in sys.modules, "word": os.environ["WORD"], "pid": os.getpid(), "group": os.getpgrp()})
    if job == "crash":
        signal.raise_signal(signal.SIGSEGV)
    if job == "raise":
        raise KeyError(job)
    await_turn()
