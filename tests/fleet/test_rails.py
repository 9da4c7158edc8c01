"""`collectives` over gloo between four real hosts with three rails each. test_pairing.py has other faults."""

import re
from types import SimpleNamespace

import pytest

from tests import hosts
from tests.support import eventually

SETTINGS = ("buffer_mib=1", "steps=5")
RAILS = ["run", "--family", "collectives", *(f"--set=collectives.{setting}" for setting in SETTINGS)]
HEALTHY, SLOW = "40mbit", "28mbit"  # so that the links set the pace, and not this machine's shared CPUs
TOPOLOGY = """topology:
  - {hosts: "a,b", port: eth2, switch: leaf-1}
  - {hosts: "c,d", port: eth2, switch: leaf-2}
"""

pytestmark = hosts.SECOND_QUEUE


@pytest.fixture(scope="module")
def run():
    """One run, in which c's eth0 is slow and its eth1 is cut, and eth2 has two bridges with a slow uplink."""
    hosts.require("tc")
    with hosts.Network(lacks=["dashboard"], ships_code=False) as network:
        site = {name: network.add(name) for name in "abcd"}
        network.add_rail(1)
        network.add_rail(2)
        network.split_rail(2, [site["c"], site["d"]], SLOW)
        network.start_ray(dict.fromkeys(site.values(), "--num-cpus=1"))
        for host in site.values():
            for interface in ("eth0", "eth1", "eth2"):
                host.slow_link(HEALTHY, interface)
        site["c"].slow_link(SLOW)
        site["c"].run("ip route add blackhole 10.77.1.0/25")  # its port stays up
        limit = "--set=collectives.timeout_s=8"  # the cut rail takes all of it
        cli = site["a"].cli()
        (cli.folder / "site.yaml").write_text(TOPOLOGY)
        audit = cli.json(*RAILS, "--config=site.yaml", "--set=collectives.parts=rails,fleet", limit, status=1)
        table = cli("audit", status=1).stdout

        def left_over():
            return [host.run("ls /tmp | grep fleetmark- || true") or host.processes("forks_") for host in site.values()]

        eventually(lambda: not any(left_over()), 60)
        return SimpleNamespace(audit=audit, rows=cli.rows(), table=table, left_over=left_over())


def test_the_slow_rail_and_the_cut_one_are_named_and_no_other(run):
    blamed = {(host["host"], f["part"]): f for host in run.audit["hosts"] for f in host["findings"]}
    assert blamed.keys() == {("c", "eth0"), ("c", "eth1")}
    assert re.search(r"it is bad with [abd] eth0, ", blamed["c", "eth0"]["message"])
    assert blamed["c", "eth1"]["cause"] == "unreachable"


def test_the_uplink_between_two_bridges_is_blamed_and_no_host(run):
    """Whether it fails or warns depends on this machine's noise. test_shared_parts.py has the verdicts."""
    (finding,) = run.audit["fleet"]
    assert (finding["part"], finding["cause"]) == ("the uplinks of leaf-1 or the uplinks of leaf-2", "slow-path")
    assert finding["hosts"] == list("abcd")
    assert not [f for host in run.audit["hosts"] for f in host["findings"] if f["part"] == "eth2"]


def test_each_rail_is_measured_by_itself_with_few_partners(run):
    links = run.rows.dropna(subset="peer_host")
    assert links.groupby("host").peer_host.nunique().max() <= 2
    rates = links.groupby(["host", "port"]).value.median()
    assert (rates["c", "eth0"], rates["b", "eth1"]) == pytest.approx((0.0035, 0.005), rel=0.15)
    assert "× 0.003" in run.table


def test_no_fork_server_or_its_folder_is_left_on_a_host(run):
    assert not any(run.left_over)


def test_the_other_hosts_work_together(run):
    together = run.rows.query("case_name == 'fleet-all-reduce-1-cpu-1MiB-3hosts'")
    assert sorted(together.host) == ["a", "b", "d"]
    assert list(together.value) == pytest.approx([0.005] * 3, rel=0.3)
