"""Follows which devices and rails a host has, and finds those that it has lost or swapped."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from orchestrator.causes import cause
from orchestrator.checks.ports import RAIL_DOWN
from orchestrator.expect import devices_meant
from orchestrator.model import (
    ANY_ANSWER,
    ANY_RATE,
    HEALTH,
    Device,
    Ending,
    Expectations,
    Finding,
    Inventory,
    Moment,
    Observation,
    Part,
    source_of,
)
from orchestrator.words import count

COUNT, PORTS = "the number of devices", source_of(HEALTH, "ports")  # sources
MISSING = cause(
    "missing",
    "untested",
    "inspect",
    Ending.READING,
    "missing",
    "look for it with `lspci`, and for Xid errors in `dmesg`",
)
REPLACED = cause(
    "replaced", "warn", "none", Ending.READING, "swapped for another card", "if you replaced it, there is nothing to do"
)
_RAILS_GONE = cause(
    "rail-missing", "fail", "inspect", Ending.READING, "rails have gone", "look for their adapters with `lspci`"
)
_OF_PORTS = {"family": HEALTH, "case_name": "ports", "sources": frozenset([PORTS]), "is_stated": True}


@dataclass(slots=True)
class Card:
    device: Device
    arrived: Moment
    listed: Moment  # when an inventory last had it
    seen_at: float | None = None  # when a case or a check last ran on it
    measured_at: float | None = None
    is_missing: bool = False
    left: Moment | None = None
    tested: Moment | None = None  # when it first passed under load
    successor: str | None = None  # the card that took its place
    became: str | None = None  # its own new id, once MIG has changed or a stand-in has answered

    @property
    def is_card(self) -> bool:
        """Only these are counted, and missed."""
        return not (self.device.is_stand_in or self.device.is_cpu)


class Profile(NamedTuple):
    """What a host is compared with its like in. None is what is not known, or what `expect` decides."""

    model: str
    size: int | None
    has_gap: bool  # in its cards' numbers
    ports: int | None
    rails: int | None
    rails_down: tuple[str, ...]
    cards: tuple[tuple[str, str, str | None, str | None, float | None], ...]  # id, model, driver, firmware and memory


@dataclass
class Update:
    ids: dict[str, str] = field(default_factory=dict)  # the known card that a stand-in or a mere number stands for
    findings: list[Finding] = field(default_factory=list)
    is_counted: bool = False
    arrived: list[str] = field(default_factory=list)
    left: list[Card] = field(default_factory=list)


class Roster:
    def __init__(self, moved: Mapping[tuple[str, float], Moment]) -> None:
        """`moved` says, by a card's id and its arrival here, when it turned up in another host."""
        self.cards: dict[str, Card] = {}  # with the missing ones
        self.former: list[Card] = []
        self.size = 0  # how many cards it should have
        self.last_read = Inventory()  # its ports and rails
        self._moved = moved
        self._count: int | None = None
        self._most = 0  # cards that it has had, less those that went to other hosts
        self._rails_had: dict[bool, int] = {}  # by whether a check saw them, since a run in a container may see fewer
        self._rails_lost: set[str] = set()

    @property
    def all_cards(self) -> list[Card]:
        """The present ones last."""
        return [*self.former, *self.cards.values()]

    def update(self, seen: Observation, moment: Moment, expected: Expectations, is_accepted: bool) -> Update:
        update, inventory = Update(), seen.inventory
        here = self._identify(seen, update)
        # A card may have been to another host and back since this one was last looked at.
        known = [self.cards[device.device_id] for device in here if device.device_id in self.cards]
        self._part_with([card for card in known if self._moved_at(card, moment)], moment, update)
        for device in here:
            self._list(device, moment, update)
        cards = [device for device in here if not (device.is_stand_in or device.is_cpu)]
        is_identified = bool(cards) or (bool(here) and not any(device.is_stand_in for device in inventory.devices))
        update.is_counted = is_identified and inventory.withheld >= 0
        absent = [card for device_id, card in self.cards.items() if card.listed != moment]
        is_whole = update.is_counted and not inventory.withheld
        if update.arrived and absent:
            absent = self._swap(seen, absent, is_whole, moment, update)
        if update.is_counted:
            self._count_cards(seen, cards, absent, expected, is_accepted, moment, update)
        elif is_identified:
            self._part_with([card for card in absent if card.device.device_id.endswith(":host")], moment, update)
        for card in update.left:
            card.became = self._new_id_of(card)
        update.findings += self._rails(seen, is_accepted)
        return update

    def part_with_moved(self) -> Update:
        """The cards that another host has had since this one was last looked at."""
        update = Update()
        for card in list(self.cards.values()):
            if moment := self._moved_at(card):
                self._part_with([card], moment, update)
        return update

    def _moved_at(self, card: Card, before: Moment | None = None) -> Moment | None:
        moment = self._moved.get((card.device.device_id, card.arrived.order))
        return moment if moment and (before is None or moment.order < before.order) else None

    def _new_id_of(self, card: Card) -> str | None:
        old = card.device
        if old.is_stand_in:
            return card.successor
        others = [each.device for name, each in self.cards.items() if each.is_card and name != old.device_id]
        split = [each for each in others if "MIG-" in old.device_id + each.device_id]
        same = _in_place_of(old, [each for each in split if old.serial is None or each.serial in (None, old.serial)])
        return same.device_id if same else None

    def profile(self, expected: Expectations) -> Profile | None:
        devices = [card.device for card in self.cards.values() if card.is_card and not card.is_missing]
        cpus = [card.device for card in self.cards.values() if card.device.is_cpu]
        if not (devices or cpus):
            return None
        model, read = (devices or cpus)[0].accelerator, self.last_read
        is_comparable = devices and "devices" not in expected and "-MIG-" not in model and self._count == self.size
        has_gap = len(devices) == self.size and any((device.index or 0) >= self.size for device in devices)
        traits = [None if key in expected else key for key in ("driver", "firmware", "memory_gib")]
        cards = tuple((d.device_id, d.accelerator, *(key and getattr(d, key) for key in traits)) for d in devices)
        ports = (None, None, ()) if "ports" in expected else (read.ports, read.rails, read.rails_down)
        return Profile(model, self._count if is_comparable else None, has_gap, *ports, cards)  # type: ignore[arg-type]

    def successor_of(self, device_id: str) -> str | None:
        """The card that is now in the place of one that has left."""
        successors = {card.device.device_id: card.successor for card in self.former}
        found: str | None = device_id
        while found in successors and found not in self.cards:
            found = successors.pop(found)
        return found if found in self.cards else None

    def working_cards(self) -> list[str]:
        """Or else whatever stands for the host."""
        present = {name: card for name, card in self.cards.items() if not card.is_missing}
        return [name for name, card in present.items() if card.is_card] or list(present)

    def by_known_parts(self, seen: Observation, update: Update) -> Observation:
        """With the update's findings. A log names a card that has gone by its address."""

        def known(finding: Finding) -> Finding:
            device_id = update.ids.get(finding.part.device_id) or self.card_at(finding.part.name)
            return replace(finding, part=Part(seen.host, device_id), concerns=()) if device_id else finding

        looked = {update.ids.get(device_id, device_id): sources for device_id, sources in seen.looked.items()}
        for device in seen.inventory.devices:
            if device.device_id in looked and not device.is_stand_in:
                looked[device.device_id] |= {ANY_ANSWER}
        if update.is_counted:
            looked[""] = looked.get("", frozenset()) | {COUNT}
        rates = {update.ids.get(device_id, device_id): own for device_id, own in seen.rates.items()}
        loaded = frozenset(update.ids.get(device_id, device_id) for device_id in seen.loaded)
        findings = (*map(known, seen.findings), *update.findings)
        return replace(seen, looked=looked, rates=rates, loaded=loaded, findings=findings)

    def card_at(self, address: str) -> str | None:
        return next((name for name, card in self.cards.items() if card.device.pci_address == address), None)

    def _identify(self, seen: Observation, update: Update) -> list[Device]:
        """The devices that are themselves. A card that has stopped answering cannot give its id, and another tool may
        only number them."""
        devices, here = seen.inventory.devices, []
        named = {device.device_id for device in devices}
        others = [card.device for name, card in self.cards.items() if card.is_card and name not in named]
        for device in devices:
            number = int(device.device_id) if device.device_id.isdigit() else device.index
            is_numbered = device.device_id in (str(number), f"{seen.host}:{number}")
            same = None
            if device.device_id.endswith(":host") and device.is_stand_in and self.cards.keys() - named:
                continue
            if device.is_stand_in or is_numbered:
                same = _in_place_of(device._replace(index=number), others)
            if device.is_stand_in and others:
                same = same or others[0]
            if same:
                others.remove(same)
                update.ids[device.device_id] = same.device_id
            if not same or is_numbered:
                here.append(same or device)
        return here

    def _list(self, device: Device, moment: Moment, update: Update) -> None:
        card = self.cards.get(device.device_id)
        if card is None:
            self.cards[device.device_id] = Card(device, moment, moment)
            update.arrived.append(device.device_id)
            return
        if device != card.device:
            card.device = card.device._replace(**{k: v for k, v in device._asdict().items() if v is not None})
        card.listed, card.is_missing = moment, False

    def _swap(
        self, seen: Observation, absent: list[Card], is_whole: bool, moment: Moment, update: Update
    ) -> list[Card]:
        """Gives each new card the absent one whose place it has taken, and returns the others."""
        new = [self.cards[device_id] for device_id in update.arrived if self.cards[device_id].is_card]
        old = [card for card in absent if not card.device.is_cpu]
        is_another_machine = (
            is_whole and len(old) > 1 and len(old) + len(new) == sum(c.is_card for c in self.cards.values())
        )
        pairs = []
        for is_in_place in (True, False) if is_whole else (True,):
            for card in list(new):
                devices = [each.device for each in old]
                if same := _in_place_of(card.device, devices) if is_in_place else next(iter(devices), None):
                    pairs.append((old.pop(devices.index(same)), card))
                    new.remove(card)
        for before, card in pairs:
            before.successor, ids = card.device.device_id, f"{before.device.device_id} {card.device.device_id}"
            is_named = before.is_card and not before.device.device_id.startswith(f"{seen.host}:")
            if is_named and not is_another_machine and "MIG-" not in ids:
                serial = f" (serial {before.device.serial})" if before.device.serial else ""
                detail = f"{before.device.device_id}{serial} was in this place in run {before.listed.run_id}"
                part, sources = Part(seen.host, card.device.device_id), frozenset([ANY_RATE])
                update.findings.append(REPLACED.finding(part, "replaced", detail, sources=sources, signature=seen.host))
        gone = [before for before, _ in pairs] + (old if is_another_machine and pairs else [])
        self._most = 0 if is_another_machine and pairs else self._most
        self._part_with(gone, moment, update)
        return [card for card in absent if not card.left]

    def _count_cards(
        self,
        seen: Observation,
        cards: list[Device],
        absent: list[Card],
        expected: Expectations,
        is_accepted: bool,
        moment: Moment,
        update: Update,
    ) -> None:
        """A host should have as many cards as it ever had, less those that went to other hosts. A number in `expect`
        decides alone."""
        withheld, wanted = seen.inventory.withheld, expected.get("devices")
        meant = devices_meant(seen.inventory.devices, expected) if wanted and not cards else cards
        has = self._count = withheld + count_cards(meant)
        if withheld:
            absent = [card for card in absent if card.is_missing or card.device.is_stand_in]
        moved = [card for card in absent if (card.device.device_id, card.arrived.order) in self._moved]
        self._most = has if is_accepted else max(self._most - len(moved), has)
        self.size = wanted or self._most
        self._most = min(self._most, self.size)
        lost = sorted((c for c in absent if c.is_card and c not in moved), key=lambda card: -card.listed.order)
        lost = lost[: max(self.size - has, 0)]
        self._part_with([card for card in absent if card not in lost], moment, update)
        missing: dict[str, object] = {"sources": frozenset([COUNT])}
        missing |= {"verdict": "fail", "label": MISSING.name} if wanted else {}
        for card in lost:
            card.is_missing = True
            evidence = f"{card.device.device_id} was in this host in run {card.listed.run_id}"
            part = Part(seen.host, card.device.device_id)
            update.findings.append(MISSING.finding(part, "missing", evidence, signature=seen.host, **missing))
        if (nameless := self.size - has - len(lost)) > 0:
            against = f"and `expect` says {wanted}" if wanted else f"where it had {self.size}"
            update.findings.append(missing_devices(seen.host, nameless, f"it has {has}, {against}", **missing))

    def _part_with(self, cards: list[Card], moment: Moment, update: Update) -> None:
        for card in cards:
            card.left = moment
            del self.cards[card.device.device_id]
        self.former += cards
        update.left += cards

    def _rails(self, seen: Observation, is_accepted: bool) -> Iterator[Finding]:
        """After a boot, a host cannot tell by itself that a rail has ever been up."""
        now, before = seen.inventory, self.last_read
        if now.ports is None and now.rails is None:
            return
        self.last_read = now
        if now.rails is None or is_accepted:
            self._rails_had, self._rails_lost = {}, set()
        if now.rails is None:
            return
        stated = {f.part.name for f in seen.findings if (f.cause, f.verdict) == (RAIL_DOWN.name, "fail")}
        fallen = set(now.rails_down).difference(before.rails_down) if before.rails and not is_accepted else set()
        self._rails_lost = (self._rails_lost | fallen | stated).intersection(now.rails_down)
        for name in sorted(self._rails_lost - stated):
            finding = RAIL_DOWN.finding(Part(seen.host, name=name), "check", "", label=RAIL_DOWN.name, **_OF_PORTS)
            yield replace(finding, detail="it was up at an earlier look", extent={"": 0})
        had = self._rails_had[seen.origin == "check"] = max(self._rails_had.get(seen.origin == "check", 0), now.rails)
        if now.rails < had:
            detail = f"it has {count(now.rails, 'rail')}, where it had {had}"
            finding = _RAILS_GONE.finding(Part(seen.host, name="fabric ports"), "missing", "", **_OF_PORTS)
            yield replace(finding, label=_RAILS_GONE.name, detail=detail, extent={"": had - now.rails})


def count_cards(devices: Iterable[Device]) -> int:
    """A card that is split by MIG counts once."""
    return len({device.index if "-MIG-" in device.accelerator else device.device_id for device in devices})


def missing_devices(host: str, number: int, evidence: str, **more: object) -> Finding:
    """Of cards that have never given their ids."""
    return MISSING.finding(Part(host, name="devices"), "missing", evidence, extent={"": number}, **more)


def _in_place_of(device: Device, others: list[Device]) -> Device | None:
    at_address = (other for other in others if device.pci_address and other.pci_address == device.pci_address)
    unplaced = (other for other in others if not (device.pci_address and other.pci_address))
    at_index = (other for other in unplaced if device.index is not None and other.index == device.index)
    return next(at_address, None) or next(at_index, None)
