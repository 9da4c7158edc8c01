"""Like devices vote on the bits of a deterministic result, and one that stands alone is named."""

from collections import Counter
from collections.abc import Iterator, Sequence

from orchestrator.causes import cause
from orchestrator.groups import grouped
from orchestrator.judge.row_findings import Flagged, on_row
from orchestrator.judge.tables import first_of_each
from orchestrator.model import Ending
from orchestrator.store.database import Database
from orchestrator.store.schema import Row
from orchestrator.words import count

_OUTVOTED = cause(
    "outvoted",
    "fail",
    "replace",
    Ending.REPLACEMENT,
    "it computes other bits than its like",
    "drain it, and have it replaced",
)
_DIFFERS = cause(
    "odd-digest",
    "warn",
    "retest",
    Ending.READING,
    "it computes other bits than its like, and no majority in its own host shows which are right",
    "compare that host's libraries with the others', and if they are the same have the device inspected",
)
# A kind has one model, case, driver, firmware and software.
_BALLOTS = """
    select *, hash(kind, split_part(digest, '-', 1)) as electorate
    from run where digest is not null and status = 'ok'
"""
_DISPUTED = f"""({_BALLOTS}
    qualify min(digest) over (partition by electorate) <> max(digest) over (partition by electorate))"""
_WITHOUT_AGREEMENT = f"""
    select count(distinct device_id) from (
        from (select distinct electorate, device_id, digest from ({_BALLOTS}))
        qualify count(*) over (partition by electorate) = count(distinct digest) over (partition by electorate))"""


def vote_findings(db: Database) -> Iterator[Flagged]:
    if db.has("run_stored where digest is not null"):
        ballots = first_of_each(db, _DISPUTED, "electorate, host, device_id, digest")
        for alike in grouped(ballots, lambda row: row["electorate"]).values():
            yield from _odd_ones(alike)


def vote_notes(db: Database) -> Iterator[str]:
    if db.has("run_stored where digest is not null") and (devices := db.value(_WITHOUT_AGREEMENT)):
        yield (
            f"The vote could not judge {count(devices, 'device')}: "
            "it needs two devices of the same model and software that give the same digest."
        )


def _odd_ones(ballots: Sequence[Row]) -> Iterator[Flagged]:
    """Two broken devices do not make the same mistake, so a digest that several have is another software's. Only the
    devices of one host are sure to have the same, and where many of those differ the kernel may not repeat."""
    votes, hosts = Counter(row["digest"] for row in ballots), grouped(ballots, lambda row: row["host"])
    for row in (row for row in ballots if votes[row["digest"]] == 1):
        neighbours = Counter(own["digest"] for own in hosts[row["host"]] if own["device_id"] != row["device_id"])
        confirmed = [digest for digest in neighbours or votes if votes[digest] > 1]
        if not (confirmed or neighbours):
            continue
        others = max(confirmed or neighbours, key=lambda digest: (neighbours[digest], votes[digest]))
        is_outvoted = bool(confirmed) and 2 * neighbours[others] > neighbours.total()
        own, theirs = (digest.partition("-")[2] for digest in (row["digest"], others))
        evidence = f" gave the digest {own}, and {count(votes[others], 'like device')} {theirs}"
        if neighbours:
            evidence += f", {neighbours[others]} of them in its host"
        why, kind = (_OUTVOTED, "wrong") if is_outvoted else (_DIFFERS, "suspect")
        yield row, on_row(why, row, kind, evidence, label=why.name)
