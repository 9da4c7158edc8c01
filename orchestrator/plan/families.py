"""Finds a family: one of ours, a user's file, or an installed package's entry point."""

import functools
import importlib
import importlib.metadata
import importlib.util
import linecache
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.model import HEALTH
from tasks.settings import BaseSettings, resolve_name
from tasks.spec import Away, Case, Device, Workload

# In the order in which they run.
BUILT_IN = (
    "gemm",
    "memory",
    "host-link",
    "kernels",
    "attention",
    "float8",
    "train-torch",
    "train-jax",
    "inference",
    "integrity",
    "collectives",
    "storage",
    HEALTH,
)
NEED_SETTINGS = ("storage",)  # a preset runs these only if they are given some
# The families of each preset; None is all of ours.
PRESETS: dict[str, tuple[str, ...] | None] = {
    "quick": ("gemm", "memory", "host-link", "integrity", HEALTH),
    "standard": None,
    "full": None,
    "burn-in": ("integrity", HEALTH),
}
DURATION_SETTING = "integrity.burn_in_s"  # what `--duration` sets
ENTRY_POINT_GROUP = "fleetmark.families"
MAX_CASES = 4096  # of one family on one device
# A case may take this share of a device's memory; the rest is for the framework, and on a CPU for the host.
USABLE_MEMORY = {"cuda": 0.9, "rocm": 0.9, "tpu": 0.9, "cpu": 0.6}


@dataclass(frozen=True)
class Family:
    """A family by reference, which can be stored in a plan and sent to a worker."""

    name: str
    module_name: str
    source: str | None = None  # the text of a user's file

    @property
    def module(self) -> ModuleType:
        return _load(self)

    @property
    def version(self) -> int:
        return getattr(self.module, "VERSION", 1)

    @property
    def settings_type(self) -> type[BaseSettings]:
        return getattr(self.module, "Settings", BaseSettings)

    @property
    def checks(self) -> list[str]:
        """The subjects that it has a check for."""
        return [per for per in ("host", "device") if callable(getattr(self.module, f"check_{per}", None))]

    @property
    def kinds(self) -> Collection[str]:
        return getattr(self.module, "KINDS", USABLE_MEMORY)

    @property
    def has_cases(self) -> bool:
        return hasattr(self.module, "cases")

    def may_fork(self, framework: str | None) -> bool:
        """Whether its process may find torch imported. A user's family may set variables before it imports torch."""
        return framework == "torch" and self.name in BUILT_IN

    def preset(self, name: str) -> dict[str, Any]:
        presets = getattr(self.module, "PRESETS", {})
        return presets[name].model_dump(mode="json") if name in presets else {}

    def cases(self, settings: Mapping[str, Any], device: Device) -> list[Case]:
        """What to run on the device; a case that cannot apply there carries the reason."""
        if not self.has_cases:
            return []
        if device.kind not in self.kinds:
            return [Case(name="all", skip=f"{self.name} does not apply to {device.kind} devices")]
        cases: dict[str, Case] = {}
        for case in self.module.cases(self.settings_type.model_validate(settings), device):
            if not isinstance(case, Case):
                raise UsageError(f"the function `cases` of {self.name} must yield Case objects, not {case!r:.60}")
            try:
                case.require_valid()
            except ValueError as error:
                raise UsageError(f"{self.name} {case.name}: {error}") from None
            if case.name in cases:
                raise UsageError(f"{self.name} has two cases named {case.name!r}")
            if len(cases) == MAX_CASES:
                raise UsageError(f"{self.name} has more than the limit of {MAX_CASES} cases: narrow its settings")
            cases[case.name] = _skip_if_too_large(case, device)
        return list(cases.values())

    @property
    def can_warm_up(self) -> bool:
        return callable(getattr(self.module, "warm_up", None))

    def warm_up(self, cases: list[Case], device: Device) -> None:
        self.module.warm_up(cases, device)

    @property
    def can_rehearse(self) -> bool:
        return self.can_warm_up and callable(getattr(self.module, "rehearse", None))

    def rehearse(self, cases: list[Case], device: Device, away: Away) -> None:
        self.module.rehearse(cases, device, away)

    def shares_process(self, cases: Iterable[Case]) -> bool:
        """JAX never gives its memory back."""
        return getattr(self.module, "SHARES_PROCESS", False) and all(case.framework != "jax" for case in cases)

    def prepare(self, case: Case, device: Device) -> Workload:
        return self.module.prepare(case, device)


def built_in(name: str) -> Family:
    return Family(name, "orchestrator.checks.family" if name == HEALTH else f"tasks.{name.replace('-', '_')}")


HEALTH_FAMILY = built_in(HEALTH)


def _skip_if_too_large(case: Case, device: Device) -> Case:
    usable_bytes = device.memory_bytes * USABLE_MEMORY[device.kind]
    if case.skip or not usable_bytes or (case.memory_bytes or 0) <= usable_bytes:
        return case
    needed_gib = (case.memory_bytes or 0) / 2**30
    return replace(case, skip=f"needs {needed_gib:.1f} GiB, and {usable_bytes / 2**30:.1f} GiB are usable")


def find(given: str, folder: Path = Path()) -> Family:
    """A file's path is relative to `folder`."""
    return _from_file(folder / os.path.expanduser(given)) if given.endswith(".py") else installed(given)


def installed(given: str) -> Family:
    """One of ours, or of an entry point."""
    try:
        return built_in(resolve_name(given, BUILT_IN, "family"))
    except ValueError:
        modules = {point.name: point.module for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}
    try:
        name = resolve_name(given, [*BUILT_IN, *modules], "family")
    except ValueError as error:
        raise UsageError(str(error)) from None
    return _checked(Family(name, modules[name]), modules[name])


def in_running_order(families: Iterable[Family]) -> list[Family]:
    return sorted(
        set(families), key=lambda f: (BUILT_IN.index(f.name) if f.name in BUILT_IN else len(BUILT_IN), f.name)
    )


def _from_file(path: Path) -> Family:
    if path.stem.replace("_", "-").lower() in BUILT_IN:
        raise UsageError(f"{path} has the name of a built-in family: rename it")
    try:
        source = importlib.util.decode_source(path.read_bytes())
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"cannot read the family {path}: {error}") from None
    return _checked(Family(path.stem, f"fleetmark_family_{path.stem}", source), str(path))


def _checked(family: Family, where: str) -> Family:
    try:
        module = family.module
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise UsageError(f"cannot load the family {where}: {type(error).__name__}: {error}") from None
    for function in ("cases", "prepare") if family.has_cases or not family.checks else ():
        if not callable(getattr(module, function, None)):
            raise UsageError(f"the family {where} lacks the function `{function}`, or for a check `check_host`")
    return family


@functools.cache
def _load(family: Family) -> ModuleType:
    if family.source is None:
        return importlib.import_module(family.module_name)
    module = sys.modules[family.module_name] = ModuleType(family.module_name)
    filename = f"<family>/{family.name}.py"
    # Tracebacks, and Triton's and torch's compilers, look the text up here.
    linecache.cache[filename] = (len(family.source), None, family.source.splitlines(keepends=True), filename)
    exec(compile(family.source, filename, "exec"), module.__dict__)
    return module
