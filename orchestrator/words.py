"""Numbers and names as a message gives them."""

import itertools
import re
from collections.abc import Iterable, Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 100 else f"{value:.3g}"


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would act on."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def naturally(name: str) -> list[str]:
    """A key by which gpu9 comes before gpu10."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def share(fraction: float | None, is_estimate: bool | None = False) -> str:
    return "" if fraction is None or fraction != fraction else f"{'~' if is_estimate else ''}{fraction:.1%}"


def part_name(kind: str | None, index: int | None, otherwise: str = "") -> str:
    """Such as `GPU 3`."""
    unit = kind.upper() if kind in ("cpu", "tpu") else "GPU" if isinstance(kind, str) else "device"
    return unit if kind == "cpu" else otherwise if index is None else f"{unit} {index}"


def device_label(host: str, kind: str | None, index: int | None) -> str:
    """Such as `gpu-17 GPU 3`."""
    return f"{host} {part_name(kind, index)}".rstrip()


def parts_named(parts: Iterable[str]) -> str:
    """Such as `GPUs 0-3, 6`."""
    names = sorted(set(parts))
    numbered = [match for name in names if (match := re.fullmatch(r"(GPU|TPU|device) (\d+)", name))]
    if len(names) < 2 or len(numbered) < len(names) or len({match[1] for match in numbered}) > 1:
        return some_of(names, 3)
    return f"{numbered[0][1]}s {spans((int(match[2]) for match in numbered), len(numbered))}"


def spans(numbers: Iterable[int], most: int) -> str:
    """Such as `0-3, 6`."""
    placed = enumerate(sorted(numbers))
    runs = [[number for _, number in run] for _, run in itertools.groupby(placed, lambda pair: pair[1] - pair[0])]
    shown = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:most])
    return shown + (f" and {sum(map(len, runs[most:])):,} more" if runs[most:] else "")


def some_of(names: Sequence[str], most: int = 5, between: str = ", ") -> str:
    return between.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def age(seconds: float) -> str:
    seconds = max(seconds, 0)
    length, unit = next(
        (n, unit) for n, unit in ((86_400, "day"), (3600, "hour"), (60, "minute")) if seconds >= 2 * n or n == 60
    )
    return count(int(seconds // length), unit)


def is_device(given: str, host: str, device_id: str, index: int | None, serial: str | None, *also: str | None) -> bool:
    """Whether the text names it: by its id, its serial, as `host:index`, or by what it is `also` called."""
    return given.strip().lower() in (name.lower() for name in (device_id, serial, f"{host}:{index}", *also) if name)


def follows_card(device_id: str) -> bool:
    """Whether the id names the same card on any host. Another tool may number each host's devices from 0."""
    return not device_id.isdigit()
