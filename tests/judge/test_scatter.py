"""What a run's own rates show: their scatter, a host's routes, a collapse, and that nothing was compared."""

import itertools
import math
from statistics import NormalDist

import pytest

from tests.judge.fleets import UNRATED, audit, flagged, fleet, healthy, rail, row

OWN = {"family": "mine", "case_name": "copy", "unit": "GB/s", "accelerator": UNRATED}


def matrix(rate, gpus=8, **more):
    pairs = list(itertools.permutations(range(gpus), 2))
    link = OWN | {"subject": "link"} | more
    jitter = healthy(len(pairs), 1, 0.003)
    return [
        row(a, rate(a, b) * luck, peer_device_id=f"GPU-{b}", **link) for (a, b), luck in zip(pairs, jitter, strict=True)
    ]


@pytest.mark.parametrize(("gpus", "slow"), [(8, {2}), (4, {2}), (8, {2, 5})])
def test_links_that_agree_show_a_gpu_that_is_12_percent_slow_on_all_of_its_own(gpus, slow):
    rows = matrix(lambda *ends: 370 * (0.88 if slow & set(ends) else 1), gpus)
    assert flagged(rows) == {f"GPU-{n}": "fail" for n in slow}


def test_devices_that_agree_show_a_slow_one_and_those_that_scatter_only_a_far_slower_one():
    assert flagged(fleet([88, *healthy(7, 100, 0.003)], **OWN)) == {"GPU-0": "fail"}
    assert len(flagged(fleet([60, 70, 80, *healthy(5, 100, 0.003)], **OWN))) == 3
    scattered = [100 * math.exp(NormalDist(0, 0.07).inv_cdf(n / 33)) for n in range(1, 33)]
    assert flagged(fleet(scattered, **OWN)) == {}
    assert flagged(fleet([50, *scattered[1:]], **OWN)) == {"GPU-0": "fail"}


def test_many_faults_do_not_widen_a_declared_spread():
    assert len(flagged(fleet([70, 75, 80, 85, 100, 100, 100, 100], accelerator=UNRATED))) == 4


ROUTES = {
    "two sockets": (6, lambda a, b: 26.3 if a // 3 == b // 3 else 22),
    "unequal sockets": (6, lambda a, b: 26.3 if a // 4 == b // 4 else 15),
    "one alone on its socket": (5, lambda a, b: 26.3 if a // 4 == b // 4 else 22),
    "one of three alone": (3, lambda a, b: 52 if a // 2 == b // 2 else 38),
    "one of ten alone": (10, lambda a, b: 21 if a // 9 == b // 9 else 18.5),
    "switches and sockets": (8, lambda a, b: 52 if a // 2 == b // 2 else 44 if a // 4 == b // 4 else 30),
    "bridged pairs": (4, lambda a, b: 260 if a // 2 == b // 2 else 50),
}


@pytest.mark.parametrize(("gpus", "rate"), ROUTES.values(), ids=ROUTES)
def test_unlike_routes_are_no_fault(gpus, rate):
    assert flagged(matrix(rate, gpus)) == {}


@pytest.mark.parametrize("name", ["two sockets", "one alone on its socket", "switches and sockets"])
def test_unlike_routes_hide_no_gpu_with_half_of_its_lanes(name):
    gpus, rate = ROUTES[name]
    assert flagged(matrix(lambda *ends: rate(*ends) / (2 if 1 in ends else 1), gpus)) == {"GPU-1": "fail"}


def hosts_of(*rates):
    """Each host has a rate for the links of its GPU 0, and one for the others."""
    return [
        link | {name: f"{n}/{link[name]}" for name in ("device_id", "peer_device_id")} | {"host": f"gpu-{n}"}
        for n, (first, others) in enumerate(rates)
        for link in matrix(lambda *ends, first=first, others=others: first if 0 in ends else others, 4)
    ]


LEVEL, LONE = (26, 26), (18, 26)


@pytest.mark.parametrize(
    ("rates", "verdicts"),
    [
        ([(12, 13), (13, 26), *[LEVEL] * 4], {"0": "fail", "1": "fail"}),
        ([(18, 18), LONE, LONE, LEVEL, LEVEL], {"0": "fail"}),
        ([LONE, *[LEVEL] * 7], {"0": "warn"}),
    ],
)
def test_a_lone_route_excuses_only_its_own_host_and_warns_where_it_is_rare(rates, verdicts):
    assert {device[0]: verdict for device, verdict in flagged(hosts_of(*rates)).items()} == verdicts


@pytest.mark.parametrize(("far_ns", "slow"), [(2600, set()), (12_000, {"GPU-3"})])
def test_a_gpu_alone_on_its_socket_may_have_twice_the_latency(far_ns, slow):
    rows = matrix(lambda *ends: 1e9 / (far_ns if 3 in ends else 1200), 4, unit="1/s", spread=0.1, bound_by="host")
    assert set(flagged(rows)) == slow


def test_a_single_slow_link_is_no_route_and_a_switched_board_has_only_one():
    assert set(flagged(matrix(lambda *ends: 200 if set(ends) == {1, 3} else 370))) == {"GPU-1", "GPU-3"}
    assert len(flagged(matrix(lambda a, b: 370 if a // 4 == b // 4 else 40, accelerator="H100-SXM"))) == 8


def sweep(rates, run=99, name="all-reduce-{}MiB", **more):
    host = OWN | {"subject": "host", "bound_by": "fabric"} | more
    sizes = (4, 16, 64, 256, 1024)
    return [row(0, rate, run, **host | {"case_name": name.format(mib)}) for mib, rate in zip(sizes, rates, strict=True)]


@pytest.mark.parametrize(
    ("rows", "causes"),
    [
        (sweep([10, 30, 40, 12, 3]), ["collapse"]),
        (sweep([10, 30, 40, 12, 41]), ["collapse"]),
        (sweep([10, 30, 40, 12, 3], name="allreduce_{}000000_busbw:0"), ["collapse"]),
        (sweep([10, 30, 12, 40, 42]), []),  # where the algorithm changes
        (sweep([10, 30, 40, 35, 30]), []),
        (sweep([90, 90, 30, 30, 30], subject="device", bound_by="device"), []),  # a cache
    ],
)
def test_a_bandwidth_that_collapses_warns_with_no_reference(rows, causes):
    assert [(f.cause, f.verdict) for f in audit(rows).devices[0].findings] == [(cause, "warn") for cause in causes]


@pytest.mark.parametrize(
    ("rows", "history", "subjects"),
    [
        (sweep([1, 2, 3, 4, 5]), [], "1 host"),
        (sweep([1, 2, 3, 4, 5]), sweep([1, 2, 3, 4, 5], run=1), None),
        (rail(0, 1, 47), [], "the links of 2 hosts"),
        (rail(0, 1, 47, expected_rate=48), [], None),
        (rail(0, 1, 47) + rail(2, 3, 47), [], None),
        (fleet([9, 9, 9], per_host=1, subject="host", bound_by="host", **OWN), [], "3 hosts"),
    ],
)
def test_a_host_or_link_with_no_reference_passes_and_says_so(rows, history, subjects):
    result = audit(rows, history)
    said = [note.partition(" had no peer")[0] for note in result.notes if "no peer" in note]
    assert (result.exit_status(), said) == (0, [f"The speed of {subjects}"] if subjects else [])
