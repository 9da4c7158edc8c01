"""SuperBench's results-summary.jsonl: a line for each node, with keys of the form `benchmark/metric:rank`.

A key does not state its unit, nor whether more is better. The first row of superbench.csv that matches it does, after
the tables of docs/user-tutorial/benchmarks in microsoft/superbenchmark. `scale` gives the unit, or seconds. A `repeat`
says again what another key says: of NCCL's, the time counts for messages under 1 MB, and otherwise the bus bandwidth.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from orchestrator.decoding import read_table
from orchestrator.imports.result import Gpu, Result, check_count, per_second
from orchestrator.imports.text import Line, json_objects, shaped
from tasks.spec import Judging

FAMILY = "superbench"
SIGN = re.compile(r'"[\w.:-]{1,100}/[^"\n]{1,500}"\s?:\s?"?[-\dN]')

_NODE, _METRICS = TypeAdapter[str | int | None](str | int | None), TypeAdapter(dict[str, float | None])
_LONGEST_KEY = 1000
_RULES = read_table(Path(__file__).with_name("superbench.csv"))


def parse(lines: Sequence[Line]) -> Iterator[Result]:
    check_count(sum(text.count('":') for _, text in lines), lines[0].number)
    nodes = []
    for number, found in list(json_objects(lines)):  # so that damage is found before any other work is done
        metrics = {key: value for key, value in found.items() if "/" in key[:_LONGEST_KEY]}
        if metrics and ("node" in found or any(map(_is_known, metrics))):  # a job may log other JSON
            name = shaped(_NODE, found.get("node"), number)
            nodes.append((number, None if name is None else str(name), shaped(_METRICS, metrics, number)))
    ran = [{key.partition("/")[0] for key, value in metrics.items() if value is not None} for *_, metrics in nodes]
    usual = {name for name, n in Counter(name for names in ran for name in names).items() if 2 * n > len(nodes)}
    for (number, host, metrics), benchmarks in zip(nodes, ran, strict=True):
        for key, value in sorted(metrics.items()):
            if result := _result(key[:_LONGEST_KEY], value):
                yield replace(result, host=host, line=number)
        for name in sorted(usual - benchmarks):
            message = "most nodes of its file have results of this benchmark, and this one has none"
            lacking = Result(f"{name}/return_code", "unavailable", subject="host", columns={"message": message})
            yield replace(lacking, host=host, line=number)


def _is_known(key: str) -> bool:
    return bool(_rule(re.sub(r":\d{1,3}$", "", key[:_LONGEST_KEY])))


def _result(key: str, value: float | None) -> Result | None:
    ranked = re.fullmatch(r"(.*):(\d{1,3})", key)
    rule = _rule(ranked[1] if ranked else key)
    if ranked and rule and not rule["subject"]:
        result = Result(ranked[1], gpu=Gpu(int(ranked[2])))
    else:  # here a rank may be a NIC, a disk, or a GPU with a NUMA node
        result = Result(key, subject="host")
    if not rule or value is None:
        message = "it has no value" if rule else "its unit is not known, nor whether more is better"
        return replace(result, status="skipped", columns={"message": message})
    if rule["reading"] == "repeat":
        return None
    if rule["reading"].endswith("passes"):
        if value == (rule["reading"] == "one-passes"):
            return result
        message = f"SuperBench's {key.partition('/')[0]} failed; see its log, and run it again. "
        fault = {"message": f"{message}Evidence: {key} is {value:g}", "action": "inspect", "cause": "benchmark-failed"}
        return replace(result, status="error" if rule["reading"] == "zero-passes" else "wrong", columns=fault)
    judging, value = Judging(spread=float(rule["spread"]), bound_by=rule["bound_by"]), value * float(rule["scale"])
    if rule["reading"] == "time":
        result, value = replace(result, columns={"seconds": value}), per_second(value)
    return replace(result, value=value, unit=rule["unit"], judging=judging)


@functools.lru_cache(maxsize=2**14)
def _rule(metric: str) -> dict[str, Any] | None:
    return next((rule for rule in _RULES if re.search(rule["pattern"], metric, re.IGNORECASE)), None)
