"""Whose fault an exception is: the device's, the host's software's, a family's or our own."""

import contextlib
import re
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.hardware.probe import VENDORS
from orchestrator.plan.families import Family
from orchestrator.store.outcome import Outcome, UnfitDetails
from orchestrator.worker.telemetry import within_limit
from tasks.spec import Device, Failed, Fault, Unavailable, Unsupported, WrongResult

LOST_PEER = re.compile(r"(?i)(closed|reset) by peer|remote process|connection was likely closed|broken pipe")

_REFUSES = "busy or unavailable"
_NO_LIBRARY = "a library is missing or broken on this host ({}): install it there"
# What an exception's text may show of the host's set-up, and what the row then says. The first that matches counts.
_OF_THE_SET_UP = {
    r"cannot open shared object|not found in the system path|undefined symbol": _NO_LIBRARY,
    r"no kernel image is available": "the framework on this host has no code for this card: install a build that has",
    r"CUDA_ERROR_(INVALID_IMAGE|NO_BINARY|UNSUPPORTED_PTX)|kernel image is invalid|unsupported toolchain": (
        "this host's driver cannot load the compiled code ({}): update it"
    ),
    r"CUDA_ERROR_(INVALID_CLUSTER_SIZE|LAUNCH_OUT_OF_RESOURCES)": (
        "a kernel needs more of the card than MIG or MPS gives this process ({})"
    ),
    _REFUSES: "another process has the device to itself, or it is set to refuse work: {}",
}
_NO_MEMORY = re.compile(r"(?i)out.of.memory|RESOURCE_EXHAUSTED|can't allocate memory|_STATUS_ALLOC_FAILED")
# Searched in an exception's type and text. XLA's other status codes say that the program is at fault.
_OF_ANY_DEVICE = (
    r"\bAcceleratorError:|\bDist(Backend|Network|Store)?Error:|Triton Error \[|\bECC\b",
    r"(?i:gloo[/:]|gloo \w+ ?(error|failed))|NCCL (error|WARN|communicator|operation)|nccl[A-Z]\w*Error",
    r"(Xla|Jax)RuntimeError: (?!INVALID_ARGUMENT|UNIMPLEMENTED|NOT_FOUND|OUT_OF_RANGE)|\b(INTERNAL|DATA_LOSS): ",
    r"Connection (closed|reset) by peer",
)
_OF_THE_DEVICE = re.compile("|".join(filter(None, [*_OF_ANY_DEVICE, *(v.error_pattern for v in VENDORS.values())])))
_OF_A_PROGRAM = (
    TypeError,
    LookupError,
    AttributeError,
    NameError,
    AssertionError,
    NotImplementedError,
    ArithmeticError,
)
_OUR_FOLDER = Path(__file__).parent.parent


class UnfitWorkload(Exception):
    """What a family's `prepare` gave cannot be measured."""


def outcome_of(error: BaseException, declared_bytes: int | None = None, family: Family | None = None) -> Outcome:
    if isinstance(error, Unsupported | Unavailable | Failed | WrongResult):
        message = str(error) or type(error).__name__
        if isinstance(error, Failed | WrongResult):
            fault = next((each for each in error.args if isinstance(each, Fault)), None)
            return Outcome(
                "error" if isinstance(error, Failed) else "wrong", fault.message if fault else message, fault=fault
            )
        return Outcome("skipped" if isinstance(error, Unsupported) else "unavailable", message)
    traceback.print_exception(error)
    summary = _summary(error)
    if isinstance(error, ImportError):
        return Outcome("unavailable", _NO_LIBRARY.format(summary))
    for pattern, message in _OF_THE_SET_UP.items():
        if re.search(pattern, summary):
            return Outcome("unavailable", message.format(summary))
    if isinstance(error, MemoryError) or _NO_MEMORY.search(summary):
        if declared_bytes is None:
            return Outcome("skipped", f"does not fit the device's memory: {summary}")
        return Outcome("unavailable", f"should fit, but ran out of memory: see what else holds some ({summary})")
    for link in filter(None, (error, error.__cause__)):
        if not isinstance(link, _OF_A_PROGRAM) and _OF_THE_DEVICE.search(text := _named(link)):
            return Outcome("error", text)
    return Outcome("unavailable", describe_fault(error, family))


def told_from_busy(outcome: Outcome, devices: Sequence[Device]) -> Outcome:
    """A card that needs a reset makes CUDA say the same as one that another process has to itself.

    Where several devices worked together the broken one is not blamed here, since all of them get the outcome.
    """
    if outcome.status != "unavailable" or _REFUSES not in (outcome.message or "") or len(devices) > 1:
        return outcome
    problem = within_limit(lambda: VENDORS[devices[0].kind].why_refusing(devices[0]))
    return replace(Outcome.of_problem(problem), readings=outcome.readings) if problem else outcome


def describe_fault(error: BaseException, family: Family | None = None) -> str:
    """One line for a programming error. It is the family's if the family's code was running, and otherwise ours."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if family and (theirs := _places_in(family, places, error)):
        return _fault(f"the family {family.name}", _named(error), *theirs[-1])
    ours = [place for place in places if Path(place[0]).is_relative_to(_OUR_FOLDER)]
    return _fault("Fleetmark", _named(error), *(ours or places or [("?", None)])[-1])


def describe_traceback(text: str) -> str | None:
    """The same for an exception of ours of which another process has left only the text; None if it has left none."""
    if not (places := re.findall(r'File "([^"]+)", line (\d+)', text)):
        return None
    ours = [place for place in places if _OUR_FOLDER.name in Path(place[0]).parts]
    file, line = (ours or places)[-1]
    return _fault("Fleetmark", text.strip().rpartition("\n")[2][:300], file, int(line))


def _places_in(
    family: Family, places: list[tuple[str, int | None]], error: BaseException
) -> list[tuple[str, int | None]]:
    module = sys.modules.get(family.module_name)
    file = getattr(module, "__file__", None) or f"<family>/{family.name}.py"
    own = file.removesuffix("__init__.py")  # a package's folder
    if theirs := [place for place in places if place[0].startswith(own)]:
        return theirs
    if isinstance(error, UnfitWorkload | UnfitDetails):  # found after its code has returned
        with contextlib.suppress(AttributeError):
            code = family.module.prepare.__code__
            return [(code.co_filename, code.co_firstlineno)]
        return [(file, 1)]
    # A workload's step may be a library's function, or one that families share.
    calls_a_step = any(Path(name).name in ("harness.py", "timing.py", "clocks.py") for name, _ in places)
    return places[-1:] if calls_a_step and not Path(places[-1][0]).is_relative_to(_OUR_FOLDER) else []


def _fault(owner: str, what: str, file: str, line: int | None) -> str:
    where = "/".join(Path(file.removeprefix("<family>/")).parts[-2:])
    return f"a fault in {owner}, and not of the device: {what} ({where}, line {line})"


def _summary(error: BaseException) -> str:
    return " ".join(str(error).split())[:500]


def _named(error: BaseException) -> str:
    is_own_wording = isinstance(error, UnfitWorkload | UnfitDetails)
    return _summary(error) if is_own_wording else f"{type(error).__name__}: {_summary(error)}"
