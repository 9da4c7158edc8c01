"""Reads the config file of a check. A mistake in it must neither turn the check off nor drain a sound host."""

import difflib
import itertools
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from orchestrator.deadline import within
from orchestrator.errors import UsageError
from orchestrator.model import Expectations
from orchestrator.plan import yaml_text
from orchestrator.plan.build import build_plan, value_of
from orchestrator.plan.expect import Expected, expected_of
from orchestrator.plan.host_lists import as_patterns, matches_any, names_of, refuse_too_many
from orchestrator.plan.model import Plan
from orchestrator.store.outcome import Checked, Outcome

_LIMIT_S = 5  # it may lie on a mount that hangs
_MOST_KEYS = 1000  # that are salvaged
# The keys of `expect` that can make a failure normal, and its causes.
_EXCUSES = {
    "ports": ("port-down",),
    "port_gbit_per_s": ("port-slow",),
    "pcie_width": ("pcie-narrow", "nic-pcie-narrow"),
    "pcie_generation": ("pcie-slow",),
}


class Config(NamedTuple):
    plan: Plan
    trouble: str | None = None
    in_doubt: Collection[str] = ()  # causes that the part which could not be read may excuse

    def with_doubts(self, result: Checked) -> Checked:
        """Their failures only warn."""
        outcomes = list(result.outcomes)
        for number, fault in enumerate(each.fault for each in result.outcomes):
            if fault and fault.cause in self.in_doubt:
                outcomes[number] = Outcome.of_fault(replace(fault, verdict="warn"))
        return replace(result, outcomes=tuple(outcomes))


def read_config(config: Path, host: str, expected_before: Expectations | None) -> Config:
    """A file that is wrong gives a plan with only an `expect`: the host's last one, under the keys that are still
    valid. Without that, what is so by design would be taken for a fault."""
    valid: dict[str, object] = {}
    mentioned = set(_EXCUSES)

    def read() -> Plan:
        try:
            return build_plan(config=config)
        except BaseException:
            valid.update(_valid_expectations(config, host))
            mentioned.intersection_update(_keys_mentioned(config))
            raise

    try:
        return Config(within(_LIMIT_S, read))
    except TimeoutError as error:
        trouble = f"cannot read {config}: {error}"
    except UsageError as error:
        trouble = str(error)
    except (Exception, SystemExit) as error:  # a file that it names may raise anything
        trouble = f"cannot use {config}: {type(error).__name__}: {error}"
    expected = {**(expected_before or {}), **valid}
    plan = Plan(expect=(Expected(hosts=("*",), **expected),) if expected else ())
    unknown = mentioned - expected.keys() if expected_before is None else ()
    causes = [cause for key in unknown for cause in _EXCUSES[key]]
    return Config(plan, f"{trouble}. Only the built-in checks were done", causes)


def _keys_mentioned(config: Path) -> Collection[str]:
    """However they are misspelt or misplaced."""
    try:
        words = set(re.findall(r"\b(\w{4,20})\W?:", yaml_text.read_text(config).lower())[:_MOST_KEYS])
    except UsageError:
        return _EXCUSES
    return [key for key in _EXCUSES if difflib.get_close_matches(key, words, cutoff=0.75)]


def _valid_expectations(config: Path, host: str) -> Expectations:
    try:
        section = value_of("expect", yaml_text.read_mapping(config))
    except UsageError:
        return {}
    entries = [each for each in (section if isinstance(section, list) else [section]) if isinstance(each, dict)]
    try:
        lists = [as_patterns(value_of("hosts", entry)) for entry in entries]
        refuse_too_many(lists)
    except ValueError:
        return {}
    own = (entry for entry, hosts in zip(entries, lists, strict=True) if hosts and matches_any(names_of(host), hosts))
    settings = itertools.islice((setting for entry in own for setting in entry.items()), _MOST_KEYS)
    return expected_of(host, [each for key, value in settings if (each := _one_key(key, value))]) or {}


def _one_key(key: str, value: object) -> Expected | None:
    try:
        return Expected.model_validate({key: value, "hosts": "*"})
    except ValueError:
        return None
