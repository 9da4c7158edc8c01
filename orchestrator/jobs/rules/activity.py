"""What the ranks' stacks and GPUs say they are doing."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from orchestrator.groups import grouped
from orchestrator.jobs import causes
from orchestrator.jobs.diagnosis import Diagnosis, Process, Suspect, capitalized, named
from orchestrator.jobs.evidence import Gpu
from orchestrator.jobs.read.stacks import Profile, Stack, is_waiting, users_line
from orchestrator.jobs.rules.lateness import LEAST_COST

_LEAST_SAMPLES, _SURE = 100, 4  # the latter in standard deviations
_STRAY = 0.005  # of the samples, which are taken without pausing the process and may be torn
_MOST_SHOWN = 6
_SLOWED, _LOW_CLOCK = 0.3, 0.9  # a share of the time, and of its peers' clock


def usual_stack(profile: Profile) -> Stack:
    return max(profile.stacks, key=profile.stacks.__getitem__)


def place_of(stack: Stack) -> str:
    inner, own = stack[0], users_line(stack)
    if own == str(inner) or not own:
        return str(inner)
    return f"{'the data loader' if any('utils/data/' in frame.file for frame in stack) else inner.function}, from {own}"


def describe_stacks(profiles: Sequence[Profile]) -> list[str]:
    """The processes by their stacks, the rarest first."""
    groups = sorted(grouped(profiles, usual_stack).items(), key=lambda each: len(each[1]))
    return [
        f"{capitalized(named(p.process for p in own))}: in {place_of(stack)}." for stack, own in groups[:_MOST_SHOWN]
    ]


def has_moved(profiles: Sequence[Profile]) -> bool | None:
    """Whether any that waits has also done something else. One that has stopped may well be busy in a loop."""
    waiters = [each for each in profiles if _samples(each) > 1 and any(map(is_waiting, each.stacks))]
    if not waiters:
        return None
    return any(each.has_woken or max(each.stacks.values()) < (1 - _STRAY) * _samples(each) for each in waiters)


def outsiders(profiles: Sequence[Profile]) -> Diagnosis | None:
    """Those that are in the job's own code while the others wait."""
    waiting = [each.process for each in profiles if is_waiting(usual_stack(each))]
    if not waiting:
        return None
    stacks = {each.process: usual_stack(each) for each in profiles if not is_waiting(usual_stack(each))}
    suspects = [
        Suspect(process, causes.PROCESS_STOPPED, f"it is in {place_of(stack)}", users_line(stack))
        for process, stack in stacks.items()
    ]
    return Diagnosis("hung", suspects, waiting, is_one_of=len(set(stacks.values())) > 1)


def stragglers(profiles: Sequence[Profile]) -> Diagnosis | None:
    """Of ranks that wait in the same places, the one that waits far less than any other."""
    sampled = [each for each in profiles if _samples(each) >= _LEAST_SAMPLES]
    places = {each.process: _places_of_waits(each) for each in sampled}
    suspects = []
    for profile in sampled:
        own = places[profile.process]
        peers = [each for each in sampled if each is not profile and own <= places[each.process]]
        if peers and _waits_less(profile, least := min(peers, key=_share_waiting)):
            detail = f"it waits {_share_waiting(profile):.0%} of the time, and they {_share_waiting(least):.0%} or more"
            busiest = max((s for s in profile.stacks if not is_waiting(s)), key=profile.stacks.__getitem__)
            suspects.append(Suspect(profile.process, causes.STRAGGLER, detail, users_line(busiest)))
    return Diagnosis("slow", suspects, list(places)) if suspects else None


def has_pipeline(profiles: Sequence[Profile]) -> bool:
    waits = (stack for profile in profiles for stack in _places_of_waits(profile))
    return any("recv" in stack[0].function or "send" in stack[0].function for stack in waits)


def _samples(profile: Profile) -> int:
    return sum(profile.stacks.values())


def _places_of_waits(profile: Profile) -> set[Stack]:
    return {
        stack for stack, samples in profile.stacks.items() if is_waiting(stack) and samples > _STRAY * _samples(profile)
    }


def _share_waiting(profile: Profile) -> float:
    return sum(samples for stack, samples in profile.stacks.items() if is_waiting(stack)) / _samples(profile)


def _waits_less(one: Profile, other: Profile) -> bool:
    variance = sum(_share_waiting(each) * (1 - _share_waiting(each)) / _samples(each) for each in (one, other))
    return _share_waiting(other) - _share_waiting(one) > max(LEAST_COST, _SURE * math.sqrt(variance))


def slowed_gpus(gpus: Sequence[Gpu]) -> dict[Process, str]:
    """Those that heat or the power brake holds well under their peers' clock, each with what shows it."""
    clocks = [gpu.readings["sm_clock_mhz"] for gpu in gpus if "sm_clock_mhz" in gpu.readings]
    return {
        gpu.process: f"{describe_readings(gpu.readings)}, where its peers run at {median(clocks):,.0f} MHz"
        for gpu in gpus
        if gpu.readings.get("slowed", 0) >= _SLOWED
        and gpu.readings.get("sm_clock_mhz", math.inf) < _LOW_CLOCK * median(clocks or [0])
    }


def describe_readings(readings: Mapping[str, float]) -> str:
    forms = {"utilization": "{:.0%} utilised", "sm_active": "SMs {:.0%} active", "power_w": "{:.0f} W"}
    forms |= {"sm_clock_mhz": "{:,.0f} MHz", "temperature_c": "{:.0f} °C"}
    if readings.get("slowed"):
        forms["slowed"] = "slowed by heat or the power brake {:.0%} of the time"
    return ", ".join(form.format(readings[name]) for name, form in forms.items() if name in readings)


def is_busy(gpu: Gpu) -> bool:
    return gpu.readings.get("utilization", 0) > 0.9


def is_spinning(gpu: Gpu) -> bool:
    """A collective that waits keeps a kernel running on a few SMs."""
    return is_busy(gpu) and gpu.readings.get("sm_active", 1) < 0.2
