"""A comparison on the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from orchestrator import units, words
from orchestrator.compare.changes import Comparison
from orchestrator.report import text

MAX_DEVICES = 15
_STYLES = {"slower": "red", "faster": "green", "cannot tell": "yellow"}
_FIGURES = ("A", "B", "change", "margin")


def print_comparison(console: Console, comparison: Comparison, run_ids: Mapping[str, Sequence[str]]) -> None:
    for side, ids in run_ids.items():
        console.print(text.plain(f"{side.upper()}: {words.some_of(ids, 3)}"))
    for item in comparison.software:
        console.print(text.plain(f"{item['name']}: {words.some_of(item['a'])} → {words.some_of(item['b'])}", "bold"))
    if not comparison.software:
        console.print("No recorded version of the software differs.")

    lines = [
        (_models(case), f"{case['family']} {case['case_name']}", _basis(case), case["unit"], *_figures(case))
        for case in comparison.cases
    ]
    if lines:
        console.print()
        console.print(text.new_table(("model", "case", "compared", "unit", *_FIGURES, "result"), lines, right=_FIGURES))

    for cost, heading in (("per_watt", "For each watt, under sustained load"), ("per_dollar", "For each dollar")):
        _print_cost(console, comparison.cases, cost, heading)

    changed = [device for device in comparison.devices if device["result"] in ("slower", "faster")]
    if changed and len(comparison.devices) > 1:
        console.print(f"\n{len(changed):,} of {words.count(len(comparison.devices), 'device')} changed:")
        lines = [
            (d["host"], d["device_id"], f"{d['family']} {d['case_name']}", *_figures(d)) for d in changed[:MAX_DEVICES]
        ]
        console.print(text.new_table(("host", "device", "clearest case", *_FIGURES, "result"), lines, right=_FIGURES))
        if len(changed) > MAX_DEVICES:
            console.print("`--format json` lists them all.")
    console.print()
    for cap in comparison.power_caps:
        capped = f"{words.count(cap['devices'], 'device')} of {cap['accelerator']}"
        limits = f"{cap['limit_w']:.0f} W, where the default is {cap['default_w']:.0f} W"
        console.print(text.plain(f"Power is capped in {cap['side'].upper()}: {capped} at {limits}", "yellow"))
    if comparison.unpriced:
        console.print(text.plain(f"`prices` has no entry for {words.some_of(comparison.unpriced)}"))
    for side in run_ids:
        if failing := comparison.failing[side]:
            console.print(
                text.plain(f"Wrong, crashed, hung or without a rate in {side.upper()}: {words.some_of(failing)}", "red")
            )
        if unmatched := comparison.unmatched[side]:
            console.print(text.plain(f"Only in {side.upper()}: {words.some_of(unmatched, 3)}"))
    tally = ", ".join(f"{n} {result}" for result, n in Counter(case["result"] for case in comparison.cases).items())
    console.print(
        text.plain(f"B against A, {words.count(len(comparison.cases), 'case')}: {tally or 'none in common'}", "bold")
    )


def _print_cost(console: Console, cases: Sequence[Mapping[str, Any]], cost: str, heading: str) -> None:
    """Of each family its fastest case, a sustained one if it has any. Each case of tokens is shown, since a model may
    gain in prefill and lose in decoding."""
    known = [case for case in cases if case[f"{cost}_a"] and case[f"{cost}_b"]]
    known.sort(key=lambda case: (bool(case["per_watt_a"]), units.as_rate(case["a"], case["unit"])))
    best = {}
    for case in known:
        variant = case["case_name"] if case["unit"] == "tokens/s" else ""
        best[_models(case), case["family"], case["unit"], variant] = case
    lines = []
    for (models, family, unit, _), case in sorted(best.items()):
        a, b = case[f"{cost}_a"], case[f"{cost}_b"]
        unit = "steps/s" if units.is_latency(unit) else unit
        unit = f"{unit} per W" if cost == "per_watt" else f"{unit.removesuffix('/s')} per $"
        lines.append(
            (models, f"{family} {case['case_name']}", unit, words.rate(a), words.rate(b), f"{b / a - 1:+z.1%}")
        )
    if lines:
        console.print(f"\n{heading}:")
        console.print(text.new_table(("model", "case", "unit", *_FIGURES[:3]), lines, right=_FIGURES))


def _models(case: Mapping[str, Any]) -> str:
    return " → ".join(dict.fromkeys((case["accelerator"], case["accelerator_b"])))


def _basis(case: Mapping[str, Any]) -> str:
    if case["by"] == "device":
        return f"{case['devices_a']:,} by device"
    return f"{case['devices_a']:,}:{case['devices_b']:,} by model"


def _figures(record: Mapping[str, Any]) -> tuple[object, ...]:
    result = text.plain(record["result"], _STYLES.get(record["result"], ""))
    return (
        words.rate(record["a"]),
        words.rate(record["b"]),
        f"{record['change']:+z.1%}",
        f"±{record['margin']:.1%}",
        result,
    )
