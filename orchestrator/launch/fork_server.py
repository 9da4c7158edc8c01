"""Has torch imported while an embedded Ray starts, and only once for all of the run's families."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping

from orchestrator.plan.build import EXAMPLE_DEVICE
from orchestrator.plan.model import PlannedFamily
from orchestrator.worker.forks import SERVER_VARIABLE
from orchestrator.worker.processes import Process


@contextlib.contextmanager
def fork_server(families: Iterable[PlannedFamily], env: Mapping[str, str | None]) -> Iterator[dict[str, str]]:
    """Yields the variable that leads to it, if the families have use for one."""
    if not any(case.framework == "torch" for planned in families for case in planned.cases(EXAMPLE_DEVICE)):
        yield {}
        return
    # Only we may enter the folder. A socket's path may have 107 bytes at most, so TMPDIR will not do.
    with tempfile.TemporaryDirectory(prefix="fleetmark-", dir=os.environ.get("RAY_TMPDIR", "/tmp")) as folder:
        path = os.path.join(folder, "forks")
        server = Process("orchestrator.worker.forks_program", path, {**env, "OMP_NUM_THREADS": None})
        try:
            yield {SERVER_VARIABLE: path}
        finally:
            server.end()
