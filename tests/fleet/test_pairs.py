"""`collectives` with gloo between real hosts, one of which has a bad link."""

import pytest

from tests import hosts
from tests.support import ANY_SPEED

COLLECTIVES = ["run", "--family", "collectives", "--set", "collectives.buffer_mib=1", "--set", "collectives.steps=4"]

pytestmark = hosts.ONE_AT_A_TIME


@pytest.fixture(scope="module")
def site():
    hosts.require("tc")
    with hosts.Network() as network:
        head, *workers = (network.add(name) for name in ("a", "b", "c", "d"))
        head.start_ray()
        for worker in workers:
            worker.start_ray(head, "--num-cpus=1")
        for host in network.hosts:  # so that the links set the pace, and not this machine's shared CPUs
            host.slow_link("40mbit")
        yield head, workers[0]


def verdicts(audit):
    return {device["host"]: device["verdict"] for device in audit["devices"]}


def test_a_slow_link_is_held_against_its_host_and_not_the_partner(site):
    head, bad = site
    bad.slow_link("8mbit")
    cli = head.cli()
    assert verdicts(cli.json(*COLLECTIVES, status=1)) == {"a": "pass", "b": "fail", "c": "pass", "d": "pass"}
    pairs = cli.rows().dropna(subset="peer_host")
    slow = pairs[pairs.host == "b"]
    assert slow.peer_host.nunique() == 2 and list(slow.value) == pytest.approx([0.001] * 2, rel=0.25)
    assert list(pairs[pairs.host == "a"].status) == ["skipped", "ok"]


def test_a_cut_link_is_held_against_its_host_and_not_the_partner(site):
    head, bad = site
    bad.slow_link("40mbit")
    # Only the collectives' ports are cut: a host that Ray loses too is simply `untested`.
    bad.run("ip rule add dport 20000-29999 blackhole && ip rule add sport 20000-29999 blackhole")
    audit = head.cli().json(*COLLECTIVES, "--set", "collectives.timeout_s=15", *ANY_SPEED, status=1)
    assert verdicts(audit) == {"a": "pass", "b": "fail", "c": "pass", "d": "pass"}, audit
    assert "check this host's network" in audit["devices"][0]["findings"][0]["message"]
