"""`collectives` over gloo between five real hosts with two rails each."""

import subprocess
import sys
import time

import pytest

from tests import hosts

SETTINGS = ("buffer_mib=1", "steps=5")
RAILS = ["run", "--family", "collectives", *(f"--set=collectives.{setting}" for setting in SETTINGS)]
HEALTHY, SLOW = "40mbit", "28mbit"  # so that the links set the pace, and not this machine's shared CPUs
RANKS_AT_ONCE = 8  # two pairs of hosts on two rails

pytestmark = hosts.ONE_AT_A_TIME


@pytest.fixture(scope="module")
def network():
    hosts.require("tc")
    with hosts.Network() as network:
        head, *workers = (network.add(name) for name in "abcde")
        network.add_rail(1)
        head.start_ray(options="--num-cpus=1")
        for worker in workers:
            worker.start_ray(head, "--num-cpus=1")
        yield network


@pytest.fixture
def site(network):
    for host in network.hosts:
        host.slow_link(HEALTHY)
        host.slow_link(HEALTHY, "eth1")
    return {host.name: host for host in network.hosts}


def seconds_to_start_a_rank():
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.monotonic() - began


def blamed(audit):
    assert not audit["fleet"]
    return {(host["host"], f["part"]): f for host in audit["hosts"] for f in host["findings"]}


def test_slow_rails_are_named_though_two_bad_hosts_meet_first(site):
    site["a"].slow_link(SLOW, "eth1")
    site["b"].slow_link(SLOW, "eth1")
    site["d"].slow_link(SLOW, "eth0")
    cli = site["a"].cli()
    found = blamed(cli.json(*RAILS, "--set=collectives.parts=rails", status=1))
    assert found.keys() == {("a", "eth1"), ("b", "eth1"), ("d", "eth0")}
    assert "it is bad with b eth1, " in found["a", "eth1"]["message"]
    links = cli.rows().dropna(subset="peer_host")
    assert links.groupby("host").peer_host.nunique().max() <= 3
    assert links.query("host == 'a' and port == 'eth1'").value.median() == pytest.approx(0.0035, rel=0.15)
    assert "× 0.003" in cli("audit", status=1).stdout


def test_a_cut_rail_is_named_and_the_other_hosts_work_together(site):
    site["c"].run("ip route add blackhole 10.77.1.0/25")  # its port stays up
    cli = site["a"].cli()
    # The cut rail takes the whole limit, which must still cover a partner's late start on a busy machine.
    limit = f"--set=collectives.timeout_s={max(12, RANKS_AT_ONCE * seconds_to_start_a_rank()):.0f}"
    try:
        found = blamed(cli.json(*RAILS, "--set=collectives.parts=rails,fleet", limit, status=1))
    finally:
        site["c"].run("ip route del blackhole 10.77.1.0/25")
    assert {end: finding["cause"] for end, finding in found.items()} == {("c", "eth1"): "unreachable"}
    together = cli.rows().query("case_name == 'fleet-all-reduce-1-cpu-1MiB-4hosts'")
    assert sorted(together.host) == ["a", "b", "d", "e"]
    assert list(together.value) == pytest.approx([0.005] * 4, rel=0.3)


def test_rails_that_are_slow_alike_blame_no_host(site):
    for host in site.values():
        host.slow_link(SLOW)
        host.slow_link(SLOW, "eth1")
    audit = site["a"].cli().json(*RAILS, "--set=collectives.parts=rails")
    assert not blamed(audit)
