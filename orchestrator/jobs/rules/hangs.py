"""Finds in the dumps which ranks the others were waiting for."""

from collections.abc import Mapping

from orchestrator.groups import grouped
from orchestrator.jobs import causes
from orchestrator.jobs.diagnosis import Diagnosis, Process, Suspect, capitalized, ranks_named
from orchestrator.jobs.evidence import Evidence
from orchestrator.jobs.read.dumps import Dump
from orchestrator.jobs.read.log_lines import Reaction
from orchestrator.jobs.rules.groups import Group, needs_everyone
from orchestrator.jobs.rules.pending import Pending, Positions
from orchestrator.jobs.rules.waiting import out_of_order, waited_for

_MOST_SHOWN = 6  # waits
_LATELY = 100  # collectives
_NEARLY = 0.9  # of a timeout


class Hang:
    def __init__(self, evidence: Evidence, groups: Mapping[str, Group]) -> None:
        self._evidence, self._dumps, self._groups = evidence, evidence.dumps, groups
        self._without_dump = evidence.ranks() - self._dumps.keys()
        self._said_so = {each.rank for each in evidence.log.waiting()}
        self._silent = causes.SILENT if self._said_so else causes.UNHEARD
        self._positions = positions = Positions(self._dumps, groups, self._without_dump)
        self._rows, self._waits, self._is_gloo = positions.rows, positions.waits, positions.is_gloo
        self._idle = self._dumps.keys() - self._rows.keys() - self._said_so
        self._has_hidden_waits = any(dump.with_hidden_p2p for dump in self._dumps.values())
        self._needed = waited_for(sorted(self._waits, key=lambda wait: (not wait.code, len(wait.present))))

    def is_evident(self) -> bool:
        """Whether the dumps alone show it. Those of a running job are made at different times, and also differ."""
        if any(map(self._positions.has_run_on, self._groups.values())):
            return False
        is_anyone_in = any(not wait.is_passed for wait in self._waits)
        lacks_a_dump = self._without_dump - self._evidence.unread_ranks or self._has_lost_the_last_rank(self._ends())
        return bool(self._needed or (is_anyone_in and lacks_a_dump) or self._late())

    def rests_on_missing_dumps(self) -> bool:
        """Whether nothing else shows it. gloo's last collective looks the same if it has ended."""
        return self._is_gloo and not (self._said_so or self._needed or self._late())

    def diagnosis(self) -> Diagnosis:
        waiting = [Process(rank) for rank in self._rows]
        for rule in (self._late, self._stopped, self._out_of_order, self._unheard, self._stalled):
            if suspects := rule():
                is_each = rule == self._stopped and not (self._has_hidden_waits or self._unknown_member())
                return Diagnosis("hung", suspects, waiting, self._chain(suspects), is_one_of=not is_each)
        return Diagnosis("hung", (), waiting, [_describe(wait) for wait in self._ends()[:_MOST_SHOWN]])

    def _chain(self, suspects: list[Suspect]) -> list[str]:
        """The waits that lead to them, the nearest first."""
        reached, chain = {each.process.rank for each in suspects}, list[Pending]()
        while len(chain) < _MOST_SHOWN:
            rest = (wait for wait in self._waits if wait not in chain)
            nearest = [wait for wait in rest if reached & (wait.absent or wait.without_dump)]
            if not nearest:
                break
            chain += nearest
            reached = reached.union(*(wait.present for wait in nearest))
        return [_describe(wait) for wait in chain[:_MOST_SHOWN]]

    def _stopped(self) -> list[Suspect]:
        """Those whose own dumps show that they wait for nobody. One of them at least is waited for."""
        if not any(rank in self._needed for rank in self._waiting_for_nobody()):
            return []
        suspects = []
        for rank in sorted(self._idle):
            if wait := self._needed.get(rank):
                suspects.append(self._never_came(rank, wait.what, wait.code))
            elif not self._is_gloo and (group := self._queued_for(rank)):
                suspects.append(self._never_came(rank, f"the next collective of {group.title}", ""))
        for wait in (wait for wait in self._waits if wait.is_passed):
            detail = f"it has not finished {wait.what}, which its peers have got past"
            suspects += [Suspect(Process(rank), causes.GPU_STOPPED, detail, wait.code) for rank in sorted(wait.present)]
        if self._has_hidden_waits:
            detail = "it has left no dump, and the others may be waiting for it in a send or receive"
            suspects += [Suspect(Process(rank), self._silent, detail) for rank in self._without_dump - self._said_so]
        return [*suspects, *self._unknown_member()]

    def _unknown_member(self) -> list[Suspect]:
        """The others can leave a broadcast in which a rank still waits for a higher one, of which no dump tells."""
        if not self._is_gloo or self._said_so or self._without_dump or not self._evidence.lacks_size():
            return []
        for dump in (self._dumps[rank] for rank in sorted(self._idle & self._needed.keys())):
            if not dump.times or needs_everyone(kind := dump.kind_of(-1)):
                continue
            if self._positions.group_of(dump, -1).name not in dump.gathered:
                detail = f"if the job has such a rank, rank {dump.rank} may be waiting for it in a {kind.split()[0]}"
                return [Suspect(Process(len(self._evidence.ranks())), causes.SILENT, detail)]
        return []

    def _waiting_for_nobody(self) -> set[int]:
        return self._idle.union(*(wait.present for wait in self._waits if wait.is_passed))

    def _queued_for(self, rank: int) -> Group | None:
        """One whose other members would wait for it next, were they not stuck before that."""
        for group in self._groups.values():
            if rank in group.members and max(group.launched.values(), default=0) > group.launched.get(rank, 0):
                return group
        return None

    def _never_came(self, rank: int, what: str, code: str) -> Suspect:
        dump = self._dumps[rank]
        last = dump.code.get(len(dump.operations) - 1)
        detail = f"it never entered {what}" + (f". Its last collective was at {last}" if last else "")
        return Suspect(Process(rank), causes.PROCESS_STOPPED, detail, code)

    def _ends(self) -> list[Pending]:
        """The operations that no dump explains. With gloo, a rank that has done its work seems to be in its last."""
        ends = [wait for wait in self._waits if not wait.absent and not wait.is_passed]
        return [wait for wait in ends if wait.present & (self._needed.keys() | self._said_so)] or ends

    def _unheard(self) -> list[Suspect]:
        """Those that left no dump, and did not say in the log that they waited."""
        ends = self._ends()
        silent = self._without_dump - self._said_so
        if self._has_lost_the_last_rank(ends):
            rank = len(self._evidence.ranks())
            end = next((each for each in (*ends, *self._waits) if each.present <= self._said_so), ends[0])
            detail = f"{end.what} lacks a member, which is this rank or a higher one"
            return [Suspect(Process(rank), self._silent, detail, end.code)]
        lacking = [wait for wait in ends if wait.without_dump]
        if ends and not lacking:
            return []
        suspects = self._late(even_if_held=True)
        silent = self._without_dump if suspects else silent
        for rank in sorted(silent):
            wait = next((wait for wait in lacking if rank in wait.without_dump), None)
            has = "its dump cannot be read" if rank in self._evidence.unread_ranks else "it has left no dump"
            detail = f"{has}, and {ranks_named(wait.present)} stopped in {wait.what}" if wait else has
            suspects.append(Suspect(Process(rank), self._silent, detail, wait.code if wait else ""))
        if self._without_dump and not (silent and self._is_gloo):  # whoever waits for these may have left no dump
            detail = "it has nothing pending"
            suspects += [Suspect(Process(rank), causes.PROCESS_STOPPED, detail) for rank in sorted(self._idle)]
        for end in lacking if self._is_gloo else ():
            detail = f"it may have finished {end.what}, as another member did, and stopped then"
            for rank in sorted(end.present - self._said_so):
                if self._positions.has_another_gone_on(self._dumps[rank], self._rows[rank]):
                    suspects.append(Suspect(Process(rank), causes.PROCESS_STOPPED, detail, end.code))
        return suspects

    def _has_lost_the_last_rank(self, ends: list[Pending]) -> bool:
        if not self._is_gloo or self._without_dump or not self._evidence.lacks_size():
            return False
        if not ends or self._late() or out_of_order(self._waits):
            return False
        if self._said_so:  # with gloo, a collective that all have entered ends
            theirs = (group for group in self._groups.values() if self._said_so.intersection(group.members))
            have_all_waited = all(self._said_so.issuperset(group.members) for group in theirs)
            return all(wait.present <= self._said_so for wait in ends) or (
                have_all_waited and not self._has_hidden_waits
            )
        is_one_missed = any(group.lacks_members for group in self._groups.values())
        are_unfinished = not any(self._dumps[rank].operations["done"][-1] for wait in ends for rank in wait.present)
        return is_one_missed or are_unfinished or (bool(self._needed) and not self._has_hidden_waits)

    def _out_of_order(self) -> list[Suspect]:
        turned = {rank for rank in self._rows if self._has_broken_its_habit(rank)}
        minority = min(turned, self._rows.keys() - turned, key=len)
        suspects = []
        for rank, wait in sorted(out_of_order(self._waits, minority).items()):
            detail = f"it went into {wait.what}, while others wait for it in {self._needed[rank].what}"
            code = self._dumps[rank].code.get(self._rows[rank], "")
            suspects.append(Suspect(Process(rank), causes.MISMATCH, detail, code))
        return suspects

    def _has_broken_its_habit(self, rank: int) -> bool:
        """Whether it has never before gone from the previous kind of call to the one that it is in."""
        calls = self._dumps[rank].operations[["group", "kind"]][: self._rows[rank] + 1]
        return len(calls) > 2 and not ((calls[:-2] == calls[-2]) & (calls[1:-1] == calls[-1])).any()

    def _stalled(self) -> list[Suspect]:
        """The members of an operation that lacks nobody."""
        present = {rank: wait for wait in self._ends() for rank in wait.present}
        if self._is_gloo and self._evidence.log.has(Reaction.TIMED_OUT) and (quiet := present.keys() - self._said_so):
            detail = "the others timed out, and it did not"  # in a send or receive, which gloo does not record
            return [Suspect(Process(rank), causes.PROCESS_STOPPED, detail) for rank in sorted(quiet)]
        if len(present) == len(self._dumps) or (self._is_gloo and self._without_dump):
            return []
        present |= {rank: wait for wait in self._ends() for rank in wait.without_dump}
        return [Suspect(Process(rank), causes.STALLED, wait.what, wait.code) for rank, wait in sorted(present.items())]

    def _late(self, even_if_held: bool = False) -> list[Suspect]:
        """Those that came only when the others had given up, unless a rank without a dump may have held them."""
        rows = {rank: len(dump.operations) - 1 for rank, dump in self._dumps.items() if dump.times} | self._rows

        def collective_of(rank: int) -> tuple[str, int]:
            dump = self._dumps[rank]
            return self._positions.group_of(dump, rows[rank]).name, int(dump.operations["number"][rows[rank]])

        suspects = []
        for (name, number), ranks in grouped(rows, collective_of).items():
            group = self._groups[name]
            taken_s = self._times_to_come(group, number)
            least_s = min(taken_s.values(), default=0)
            for rank in sorted(taken_s.keys() & ranks):
                dump, late_s = self._dumps[rank], taken_s[rank] - least_s
                timeout_s = min(dump.timeouts_s[name], self._evidence.log.timeout_s)
                is_late = 0 < _NEARLY * timeout_s <= late_s
                if is_late and (even_if_held or not self._may_have_waited(dump, rows[rank] - 1, group)):
                    detail = f"it came {late_s:,.0f} s late to collective {number} of {group.title}, after a timeout"
                    code = dump.code.get(rows[rank], "")
                    suspects.append(Suspect(Process(rank), causes.PROCESS_STOPPED, detail, code))
        return suspects

    def _may_have_waited(self, dump: Dump, row: int, peers: Group) -> bool:
        """Whether a rank without a dump may have held it in that operation, while these peers went on."""
        if row < 0 or not self._without_dump:
            return False
        group = self._positions.group_of(dump, row)
        is_shared = len(self._dumps.keys() & group.members & set(peers.members)) > 1
        return self._has_hidden_waits or not (is_shared and needs_everyone(dump.kind_of(row)))

    def _times_to_come(self, group: Group, number: int) -> dict[int, float]:
        """By rank, the seconds from the collective before. Each is timed by its own clock."""
        taken_s = {}
        for rank, rows in group.rows.items():
            own = self._dumps[rank].operations[rows[-_LATELY:]]
            times = own["at"][(own["number"] == number - 1) | (own["number"] == number)]
            if len(times) == 2:
                taken_s[rank] = times[1] - times[0]
        return taken_s


def _describe(wait: Pending) -> str:
    told = f"{capitalized(ranks_named(wait.present))} stopped in {wait.what}"
    if lacking := wait.absent or wait.without_dump:
        told += f", {'waiting' if wait.absent else 'perhaps waiting'} for {ranks_named(lacking)}"
    return f"{told}, at {wait.code}." if wait.code else f"{told}."
