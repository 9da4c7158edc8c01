"""The process that tests one GPU for `check --active`. It runs one check for each turn that it is given."""

from collections.abc import Callable, Sequence

from fleet_kernels.cuda_calls import CudaError
from fleet_kernels.variants import CannotRun
from orchestrator.hardware.probe import VENDORS
from orchestrator.plan.thresholds import Thresholds
from orchestrator.store.outcome import Outcome
from orchestrator.worker.processes import attach, await_turn
from tasks.spec import Device, Fault, Unavailable

_OLD_DRIVER = "the driver is too old for this host's NVRTC, or does not match its library: update it"
# CUDA's errors that say nothing against the card.
_NOT_THE_CARDS = {
    "OUT_OF_MEMORY": "memory ran out: see what else holds some",
    "NO_DEVICE": "CUDA is not shown this GPU: check how the container or the job maps its GPUs",
    "NOT_PERMITTED": "this user may not open the GPU",
    "OPERATING_SYSTEM": "the system refused a call of the driver's: check the limit on locked memory",
    "SYSTEM_NOT_READY": "the fabric is not ready: start nvidia-fabricmanager",
    "DEVICE_UNAVAILABLE": "another process has the device to itself, or it is set to refuse work",
    **dict.fromkeys(("INVALID_IMAGE", "NO_BINARY_FOR_GPU", "STUB_LIBRARY", "SYSTEM_DRIVER_MISMATCH"), _OLD_DRIVER),
    **dict.fromkeys(("COMPAT_NOT_SUPPORTED_ON_DEVICE", "CALL_REQUIRES_NEWER_DRIVER"), _OLD_DRIVER),
}


def outcome_of(error: CudaError, device: Device) -> Outcome:
    if error.status == "DEVICE_UNAVAILABLE" and (problem := VENDORS[device.kind].why_refusing(device)):
        return Outcome.of_problem(problem)
    if error.status in _NOT_THE_CARDS:
        return Outcome("unavailable", f"{_NOT_THE_CARDS[error.status]} ({error})")
    message = f"it fails under our kernels; look for Xid errors in dmesg, and reset it. Evidence: {error}"
    return Outcome("error", message, fault=Fault(message, action="reset-gpu", cause="cuda-error"))


def serve(device: Device, thresholds: Thresholds, names: Sequence[str], send: Callable[[object], None]) -> None:
    tests = None
    for name in names:
        await_turn()
        try:
            from orchestrator.active.gpu_tests import GpuTests  # a host may lack cuda.bindings

            tests = tests or GpuTests(device, thresholds)
            send(tuple(getattr(tests, name.replace("-", "_"))()))
        except ImportError as error:
            why = f"cuda.bindings cannot be loaded on this host ({error}): install cuda-core[cu13] there"
            send((Outcome("unavailable", why),))
        except CannotRun as error:
            send((Outcome("skipped", str(error)),))
        except Unavailable as error:
            send((Outcome("unavailable", str(error)),))
        except CudaError as error:
            send((outcome_of(error, device),))


if __name__ == "__main__":
    (device, thresholds, names), send = attach()
    serve(device, thresholds, names, send)
