"""Stores files as runs: what is new in them, in the order of their times."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.imports import files, topologies
from orchestrator.imports.cards import KnownCards
from orchestrator.imports.files import Source
from orchestrator.imports.rows import rows_of
from orchestrator.imports.runs import Imported, run_columns, run_id_of
from orchestrator.imports.text import parse_time
from orchestrator.model import UNKNOWN_MODEL
from orchestrator.store.dataset import Dataset
from orchestrator.store.parquet import append
from orchestrator.store.runs import CLOCKS_DIFFER_BY, Catalog, Run
from orchestrator.store.schema import Row, parse_pairs

ONE_RUN_WITHIN = timedelta(hours=12)
_STEP, _JUST_BEFORE = timedelta(milliseconds=1), timedelta(minutes=1)


def import_files(
    dataset: Dataset,
    paths: Sequence[str | Path],
    host: str | None,
    accelerator: str | None,
    time: str | datetime | None,
) -> list[Imported]:
    """Oldest first. Nothing is stored unless all of them can be read."""
    for name, what in ((host, "a host"), (accelerator, "an accelerator")):
        if name is not None:
            files.check_name(name, what)
    given = _given_time(time)
    read = [one for path in paths for one in files.read(path, host, given)]
    sources = sorted((one for one in read if isinstance(one, Source)), key=lambda source: source.time)
    if sources and sources[-1].time > datetime.now(UTC) + CLOCKS_DIFFER_BY:
        raise UsageError(f"{sources[-1].path} is dated {sources[-1].time:%F}, in the future: give the true --time")
    of_topologies = [one for one in read if isinstance(one, topologies.TopologyFile)]
    imported = [topologies.store(dataset, one, given or datetime.now(UTC)) for one in of_topologies]
    return imported + (_import_results(dataset, sources, accelerator) if sources else [])


def _import_results(dataset: Dataset, sources: Sequence[Source], accelerator: str | None) -> list[Imported]:
    catalog = Catalog(dataset, with_checks=True)
    measured = [run for run in catalog.everything if run.origin != "import"]
    latest = next((run for run in reversed(measured) if run.origin == "run"), None)
    known, stored = KnownCards(catalog, measured), _stored(catalog, sources)

    imported, rows = [], list[Row]()
    for together in _runs(_dated(list(_in_rounds(sources)), catalog, latest)):
        run_id = run_id_of(together[0][1], "".join(source.digest for source, _ in together).encode())
        for source, at in together:
            # By host, since each has a file of its own, and an import that was killed may have written some.
            new = {name for name in source.hosts if (source.digest, name) not in stored}
            stored |= {(source.digest, name): run_id for name in new}
            shared = run_columns(run_id, at)
            added = [row | shared for row in rows_of(source, accelerator, known) if row["host"] in new] if new else []
            rows += added
            imported.append(
                Imported(
                    file=source.path,
                    families=sorted({family for family, _ in source.results}),
                    hosts=source.hosts,
                    run_id=run_id if new else stored[source.digest, source.hosts[0]],
                    rows=len(added),
                    statuses=dict(Counter(str(row["status"]) for row in added)),
                    measured_at=at if new else None,
                    notes=list(_notes(source, at, added, latest)),
                )
            )
    append(dataset, rows)
    return imported


def _given_time(time: str | datetime | None) -> datetime | None:
    if time is None:
        return None
    try:
        return datetime.now(UTC) if time == "now" else parse_time(str(time))
    except ValueError:
        raise UsageError(f"--time is `now`, or such as 2025-03-31T22:15:00Z, not {time!r:.60}") from None


def _stored(catalog: Catalog, sources: Sequence[Source]) -> dict[tuple[str, str], str]:
    """The run that holds each digest and host, of the imports that these files could repeat."""
    hosts = {host for source in sources for host in source.hosts}
    runs = [run for run in catalog.runs if run.origin == "import" and not hosts.isdisjoint(run.hosts.values())]
    if not runs:
        return {}
    rows = catalog.rows(runs, ("run_id", "host", "details"))
    return {(parse_pairs(row["details"]).get("digest", ""), row["host"]): row["run_id"] for row in rows}


def _in_rounds(sources: Sequence[Source]) -> Iterator[Source]:
    """Where the files of one night each repeat their tests, the first of each are peers, and then the second."""
    night: list[Source] = []
    for source in sources:
        if night and source.time - night[0].time > ONE_RUN_WITHIN:
            yield from sorted(night, key=lambda each: each.repeat)
            night = []
        night.append(source)
    yield from sorted(night, key=lambda each: each.repeat)


def _dated(sources: Sequence[Source], catalog: Catalog, latest: Run | None) -> list[tuple[Source, datetime]]:
    """Copying a file makes it look new. So one that states no time goes before the latest run that was measured."""
    limit = latest.ordered_at if latest else datetime.max.replace(tzinfo=UTC)
    free = max([limit - _JUST_BEFORE, *(run.ordered_at for run in catalog.runs if run.ordered_at < limit)])
    dated, previous = [], None
    for source in sources:
        at = max(source.time, previous + _STEP) if previous else source.time  # files of one time keep their order
        previous = at
        if source.dated_by == "its last change" and at >= limit:
            at = free = free + min(_STEP, (limit - free) / 2)
        dated.append((source, at))
    return sorted(dated, key=lambda pair: pair[1])


def _runs(dated: Sequence[tuple[Source, datetime]]) -> Iterator[list[tuple[Source, datetime]]]:
    """Files are one run, and so each other's peers, until one is much later or measures something again."""
    together, done = list[tuple[Source, datetime]](), set[object]()
    for source, at in dated:
        cases = {(family, result.work) for family, result in source.results}
        is_copy = any(source.digest == other.digest for other, _ in together)
        if together and not is_copy and (at - together[0][1] > ONE_RUN_WITHIN or not done.isdisjoint(cases)):
            yield together
            together, done = [], set()
        together.append((source, at))
        done |= cases
    if together:
        yield together


def _notes(source: Source, at: datetime, added: Sequence[Row], latest: Run | None) -> Iterator[str]:
    if not added:
        has_rates = any(result.value for _, result in source.results)
        advice = "" if has_rates else ". If these checks are of another day, give its --time"
        yield f"it was imported before{advice}"
        return
    if at < source.time:
        yield "it states no time, so it goes just before the latest measured run. Give --time to date it"
    elif source.dated_by == "its last change":
        yield "it states no time, so it is dated by its last change"
    if latest and at > latest.ordered_at:
        yield f"it is newer than {latest.run_id}, which `audit` now judges only with --run. `status` covers both"
    if any(row["accelerator"].startswith(f"{UNKNOWN_MODEL}-") and row["value"] for row in added):
        yield "its model is unknown, so its rates are not set against other files' hosts. --accelerator names it"
    if skipped := len({row["case_name"] for row in added if row["status"] == "skipped"}):
        yield f"{skipped:,} of its cases were skipped, and count for nothing"
