"""Turns a file's results into rows of the dataset."""

import functools
import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from orchestrator.hardware import peaks
from orchestrator.imports import dcgm
from orchestrator.imports.cards import IDENTITY, KnownCards, card_of
from orchestrator.imports.files import Source, check_name
from orchestrator.imports.result import Gpu
from orchestrator.model import UNKNOWN_MODEL, host_id


def rows_of(source: Source, accelerator: str | None, known: KnownCards) -> Iterator[dict[str, Any]]:
    """They lack the columns of their run."""
    cards = {host: known.of(host, source.time) for host in source.hosts}
    stated = {r.host: _model(accelerator or r.gpu.name) for _, r in source.results if r.gpu and r.gpu.name}
    # Rates of an unknown model are comparable within their file, and with nothing else.
    unknown = f"{UNKNOWN_MODEL}-{source.hosts[0]}"
    models = {
        host: _model(accelerator) or stated.get(host) or (held[0]["accelerator"] if held else unknown)
        for host, held in cards.items()
    }

    # CUDA numbers the GPUs that it is given from 0, so its numbers are the host's only where it had them all.
    highest = dict.fromkeys(cards, 0)
    for _, result in source.results:
        for gpu in filter(None, (result.gpu, result.peer_gpu)):
            highest[str(result.host)] = max(highest[str(result.host)], gpu.index)

    @functools.cache
    def device(family: str, host: str, gpu: Gpu | None) -> dict[str, Any]:
        if not gpu:
            return {"device_id": host_id(host), "accelerator": models[host]}
        model = _model(accelerator or gpu.name)
        if card := card_of(gpu, model, cards[host], family == dcgm.FAMILY or highest[host] + 1 >= len(cards[host])):
            return {name: card[name] for name in IDENTITY}
        model = model or models[host]
        kind = "rocm" if any(m.vendor == "AMD" for m in peaks.models_named(model)) else "cuda"
        own = {"device_index": gpu.index, "device_name": gpu.name, "device_kind": kind, "serial": gpu.serial}
        return own | {"device_id": f"{host}:{gpu.index}", "accelerator": model}

    origin = {"file": PurePath(source.path).name, "digest": source.digest}
    for family, result in source.results:
        host = str(result.host)
        row: dict[str, Any] = {"host": host, "family": family, "case_name": result.case, "subject": result.subject}
        row |= {"status": result.status, "value": result.value, "unit": result.unit, "peer_host": result.peer_host}
        row |= {
            **device(family, host, result.gpu),
            **(vars(result.judging) if result.judging else {}),
            **result.columns,
        }
        row["details"] = json.dumps(json.loads(row.get("details", "{}")) | origin)
        if result.peer_gpu:
            row |= {"peer_host": host, "peer_device_id": device(family, host, result.peer_gpu)["device_id"]}
        elif result.peer_host:  # the audit compares links of any model, and a collective's rate depends on it
            row["case_name"] += "-" + "-".join(sorted({models[host], models[result.peer_host]}))
        yield {name: _storable(value) for name, value in row.items()}


@functools.lru_cache(maxsize=256)
def _model(name: str | None) -> str | None:
    if not name:
        return None
    check_name(name, "an accelerator")
    return peaks.resolve(name).accelerator


def _storable(value: object) -> object:
    """JSON can spell half of a character."""
    return value.encode(errors="replace").decode() if isinstance(value, str) and not value.isascii() else value
