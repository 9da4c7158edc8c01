"""The program of the driver's process: it joins or starts Ray, carries out one request, and reports as it goes.

Most of our own modules are imported only while Ray starts its processes. So the request comes pickled.
"""

import contextlib
import importlib
import logging
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from orchestrator.errors import UsageError
from orchestrator.fleet.interrupts import Interrupts
from orchestrator.launch.attach import Cluster, join
from orchestrator.launch.embedded import NUMPY_VARIABLES, embedded_ray, import_ray
from orchestrator.launch.preload import importing_meanwhile
from orchestrator.worker.processes import attach, await_log, await_turn

if TYPE_CHECKING:
    from orchestrator.fleet.request import Ending


def main(request: bytes, cluster: Cluster | None, send: Callable[[object], None]) -> "Ending":
    interrupts = Interrupts()
    try:
        interrupts.listen()
        with _ray(cluster) as env:
            interrupts.listen()
            # This imports Ray, which reads its settings then: so not before an embedded Ray has set its own.
            from orchestrator.launch.serving import serve

            return serve(pickle.loads(request), env, interrupts, send)
    except (KeyboardInterrupt, Exception) as error:
        if isinstance(error, ConnectionError) or type(error).__module__.startswith("ray"):
            raise
        return _ending_by(error)


def _ray(cluster: Cluster | None) -> contextlib.AbstractContextManager[Mapping[str, str | None]]:
    if not cluster:
        return embedded_ray(meanwhile=_import_our_own)
    with importing_meanwhile("pyarrow"):  # which Ray needs before it sends a task
        join(cluster)
    return contextlib.nullcontext({})


def _import_our_own() -> None:
    """NumPy too, which would set a variable of the environment if it were first imported while Ray runs."""
    for name in ("numpy", "orchestrator.launch.serving"):
        importlib.import_module(name)


def _ending_by(error: BaseException) -> "Ending":
    from orchestrator.fleet.request import Ending
    from orchestrator.worker.faults import describe_fault

    if isinstance(error, KeyboardInterrupt):
        return Ending(stopped=True)
    if isinstance(error, UsageError):
        return Ending(error=str(error))
    logging.getLogger("orchestrator").exception("The driver failed")
    return Ending(error=describe_fault(error))


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", stream=sys.stderr)
    logging.getLogger("orchestrator").setLevel(logging.INFO)
    sys.setswitchinterval(0.0002)  # a thread that imports would hold up each of our many short waits by 5 ms
    is_embedded, send = attach()
    with contextlib.suppress(Exception):  # it will fail again, where the run's log can say so
        if is_embedded:
            import_ray()
        else:
            os.environ.update(NUMPY_VARIABLES)
            import ray  # noqa: F401
    await_log()
    request, cluster = await_turn()
    send(main(request, cluster, send))
