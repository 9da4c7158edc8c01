"""Follows machines that change their names, and cards that change their hosts."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from orchestrator.groups import grouped
from orchestrator.incidents import repeats
from orchestrator.incidents.history import Elsewhere, History, Stay
from orchestrator.incidents.roster import Card
from orchestrator.model import Incident, Moment, Observation
from orchestrator.words import follows_card

Logs = Mapping[str, Sequence[Observation]]  # by host, each in its order


def with_former_names(logs: Logs) -> dict[str, Sequence[Observation]]:
    """A new name that begins with most of the cards which another last had is that machine, and has its history."""
    named, owners = dict(logs), dict[str, str]()
    for name in sorted(filter(logs.get, logs), key=lambda name: logs[name][0].order):
        first = next((each for each in logs[name] if _cards_in(each)), None)
        if first and (formers := {owners[card] for card in _cards_in(first) if card in owners}):
            for former in sorted(formers):
                before = [each for each in named[former] if each.order < first.order]
                later, last = named[former][len(before) :], next(filter(None, map(_cards_in, reversed(before))), set())
                kept = len(last & _cards_in(first))
                is_same = 2 * kept > max(len(last), len(_cards_in(first))) and (kept > 1 or len(last) < 3)
                is_back = bool(later) and all(not _cards_in(each) or last & _cards_in(each) for each in later)
                is_back &= all(not _cards_in(each) or last & _cards_in(each) for each in logs[name])
                if is_same and is_back and any(map(_cards_in, later)):  # it has gone back to its former name
                    named[name], named[former] = _in_order(named[former], named[name]), []
                elif is_same and not any(last & _cards_in(each) for each in later):
                    named[name], named[former] = _in_order(before, logs[name]), later
        inventories = {id(each.inventory): each for each in logs[name]}
        owners |= {card: name for each in inventories.values() for card in _cards_in(each)}
    return {log[-1].host: log for log in named.values() if log}


def _in_order(*logs: Sequence[Observation]) -> list[Observation]:
    return sorted(itertools.chain(*logs), key=lambda each: each.order)


def _cards_in(seen: Observation) -> set[str]:
    devices = seen.inventory.devices
    return {d.device_id for d in devices if not (d.is_cpu or d.is_stand_in) and follows_card(d.device_id)}


class _Move(NamedTuple):
    old: str
    before: Card  # as that host had it
    new: str
    after: Card


def _moves(hosts: Iterable[History]) -> Iterator[_Move]:
    """Each card's in their order."""
    stays = defaultdict(list)
    for host in hosts:
        for card in host.roster.all_cards:
            if card.is_card and follows_card(card.device.device_id):
                stays[card.device.device_id].append((host.name, card))
    for own in stays.values():
        # Where one run had the id on several hosts, another tool has only numbered their cards.
        if len(own) > 1 and len({card.arrived.run_id for _, card in own}) == len(own):
            for before, after in itertools.pairwise(sorted(own, key=lambda stay: stay[1].arrived.order)):
                if before[0] != after[0]:
                    yield _Move(*before, *after)


def follow_moves(hosts: dict[str, History], history: Callable[[Sequence[Observation], Elsewhere], History]) -> None:
    """Folds each host that a card has left or reached again. That may reveal a move back, so each pass follows only
    the next move of each card."""
    brought: dict[str, dict[Stay, list[Incident]]] = defaultdict(dict)
    moved: dict[str, dict[Stay, Moment]] = defaultdict(dict)
    while due := [move for move in _moves(hosts.values()) if _stay(move.before) not in moved[move.old]]:
        moves = [own[0] for own in grouped(due, lambda move: move.after.device.device_id).values()]
        for move in moves:
            moved[move.old][_stay(move.before)] = move.after.arrived
        for name in {move.old for move in moves}:
            hosts[name] = history(hosts[name].log, Elsewhere(brought[name], moved[name]))
        reached = set()
        for old, before, new, after in moves:
            since, until = before.arrived.order, after.arrived.order
            carried = [each for each in _left_with(hosts[old], after) if since <= each.opened.order < until]
            brought[new][_stay(after)] = carried
            if carried or _left_with(hosts[new], after):
                reached.add(new)
        for name in reached:
            hosts[name] = history(hosts[name].log, Elsewhere(brought[name], moved[name]))


def _left_with(host: History, card: Card) -> list[Incident]:
    return [each for each in host.incidents if each.has_left and each.part.device_id == card.device.device_id]


def _stay(card: Card) -> Stay:
    return card.device.device_id, card.arrived.order


def follow_repeats(hosts: Mapping[str, History]) -> None:
    """A card that keeps failing does so in its next host too."""
    left = [each for host in hosts.values() for each in host.incidents if each.has_left]
    for incident in (each for each in left if each.cause == repeats.REPEAT.name):
        for host in hosts.values():
            if card := host.roster.cards.get(incident.part.device_id):
                repeats.carry_over(host, incident, card.arrived)
