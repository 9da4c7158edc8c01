"""Blame of switches, uplinks and racks: through the real rounds and audit, and then through time."""

from datetime import UTC, datetime, timedelta

import pytest

from benchmarks.fabric import audited, ran_at, simulate
from benchmarks.topology import judged
from orchestrator.plan.overrides import Overrides
from orchestrator.state.accepting import accept
from orchestrator.state.now import fleet_status, remember
from orchestrator.store import parquet
from orchestrator.store.dataset import Dataset
from orchestrator.topology.layers import Layer, config_layer, save
from tests.fleet.test_pairing import fleet
from tests.incidents.site import DAY, Site
from tests.judge.fleets import row
from tests.operate.cluster import Cluster

HOSTS = fleet(16)
ENTRIES = [
    {"hosts": [f"h[{4 * n}-{4 * n + 3}]"], "port": f"mlx5_{rail}", "switch": f"leaf-{rail}{n}"}
    for rail in range(2)
    for n in range(4)
] + [{"hosts": [f"h[{4 * n}-{4 * n + 3}]"], "rack": f"r{n}"} for n in range(4)]
LAYERS = [config_layer("site.yaml", ENTRIES)]
UNDER_LEAF_1 = ["h4", "h5", "h6", "h7"]


def under(ends, group, port="mlx5_0"):
    """How many of a pair's ends."""
    return sum(int(host[1:]) // 4 == group and own == port for host, own in ends)


def bad_leaf(ends):
    return 0.7 if under(ends, 1) else 1


def bad_uplinks(ends):
    return 0.7 if under(ends, 1) == 1 else 1


def measured(kept, layers=LAYERS, hosts=HOSTS):
    rows, rounds = simulate(hosts, lambda ends: ran_at(46 * kept(ends)), layers=layers)
    assert rounds <= 4
    return rows


def named(audit):
    own = {f"{host.host} {f.part}": f.verdict for host in audit.hosts for f in host.findings}
    return {f.part: f.verdict for f in audit.fleet} | own


@pytest.mark.parametrize(
    ("kept", "parts"),
    [
        (bad_leaf, ["leaf-01"]),
        (bad_uplinks, ["the uplinks of leaf-01"]),
        (lambda ends: 0 if under(ends, 1) == 1 else 1, ["the uplinks of leaf-01"]),
        (lambda ends: 0.7 if under(ends, 1) + under(ends, 1, "mlx5_1") else 1, ["r1"]),
        (lambda ends: 0.7 if ("h5", "mlx5_0") in ends else 1, ["h5 mlx5_0"]),
        (lambda ends: 0.3 if ("h5", "mlx5_0") in ends else bad_leaf(ends), ["leaf-01", "h5 mlx5_0"]),
        (lambda ends: 0.8 if ("h5", "mlx5_0") in ends else bad_uplinks(ends), ["the uplinks of leaf-01", "h5 mlx5_0"]),
        (lambda ends: 0.7 if any(under(ends, n) == 1 for n in range(4)) else 1, ["the spine of rail mlx5_0"]),
    ],
)
def test_the_fewest_parts_are_blamed(kept, parts):
    assert named(judged(measured(kept), LAYERS)) == dict.fromkeys(parts, "fail")


def test_slow_uplinks_explain_a_slow_group_too():
    def kept(ends):
        return 0.3 if 0 < sum(host in UNDER_LEAF_1 for host, _ in ends) < len(ends) and ends[0][1] != "mlx5_1" else 1

    rows = simulate(
        HOSTS, lambda ends: ran_at((46 if ends[0][1] else 90) * kept(ends)), "rails,pairs,fleet", layers=LAYERS
    )
    assert named(audited(rows[0], LAYERS)) == {"the uplinks of leaf-01": "fail"}


def test_a_healthy_fleet_meets_under_its_leaves_and_then_all_across_them():
    rows = measured(lambda ends: 1)
    across = [row for row in rows if int(row["host"][1:]) // 4 != int(row["peer_host"][1:]) // 4]
    assert len(rows) == 2 * len(across) == 2 * 16 * 2 and {row["attempt"] for row in across} == {2}


def test_leaves_that_are_built_with_half_the_uplinks_are_not_blamed_for_it():
    layers = [*LAYERS, Layer("scan", shares={entry["switch"]: 0.5 for entry in ENTRIES[:8]})]
    rows = measured(lambda ends: 1 if len({int(host[1:]) // 4 for host, _ in ends}) == 1 else 0.5, layers)
    assert not named(judged(rows, layers))


def test_without_a_topology_a_loss_between_the_halves_is_one_finding_and_drains_nobody():
    audit = judged(measured(lambda ends: 0.8 if len({int(host[1:]) // 8 for host, _ in ends}) > 1 else 1, ()), ())
    assert named(audit) == {"the network between h[0-7] and h[8-15]": "fail"} and not audit.hosts_to_drain()


class Nights:
    def __init__(self, folder):
        self.dataset, self._number = Dataset(folder), 0

    def run(self, rows):
        self._number += 1
        at = datetime.now(UTC) - timedelta(hours=10 - self._number)
        parquet.append(self.dataset, [row | {"run_id": f"r{self._number}", "measured_at": at} for row in rows])
        return fleet_status(self.dataset)


def test_the_incident_of_uplinks_ends_only_when_traffic_passes_across_them(tmp_path):
    nights = Nights(tmp_path)
    save(nights.dataset, LAYERS[0])
    (first,) = nights.run(measured(bad_uplinks)).fleet
    status = nights.run(measured(bad_uplinks, hosts=HOSTS[4:8]))  # which passes, under the leaf alone
    assert [f.incident for f in status.fleet] == [first.incident] and status.hosts_to_drain() == UNDER_LEAF_1
    status = nights.run(measured(lambda ends: 1))
    assert not named(status) and status.hosts_to_undrain() == UNDER_LEAF_1


def test_the_one_way_between_two_leaves_names_both_and_ends_for_all_their_hosts(tmp_path):
    nights = Nights(tmp_path)
    save(nights.dataset, LAYERS[0])
    status = nights.run(measured(bad_uplinks, hosts=HOSTS[:8]))
    assert named(status) == {"the uplinks of leaf-00 or the uplinks of leaf-01": "fail"}
    assert status.fleet[0].cases == 1 and not status.hosts_to_drain()
    assert not named(nights.run(measured(lambda ends: 1, hosts=HOSTS[:8])))


def test_a_way_that_is_slow_by_design_can_be_accepted(tmp_path):
    nights, rows = Nights(tmp_path), measured(bad_uplinks)
    save(nights.dataset, LAYERS[0])
    assert named(nights.run(rows))
    accept(remember(nights.dataset), "built so")
    assert not named(nights.run(rows))


def test_neighbours_with_one_symptom_get_a_hint_and_a_later_topology_names_their_leaf(tmp_path, cli):
    nights = Nights(cli.results)
    status = nights.run(measured(bad_leaf, ()))
    assert len(named(status)) == 4 and "h[4-7] have neighbouring names" in status.notes[0]
    assert named(fleet_status(nights.dataset, overrides=Overrides(topology=ENTRIES))) == {"leaf-01": "fail"}
    save(nights.dataset, LAYERS[0])
    (finding,) = cli.json("status", status=1)["fleet"]
    assert (finding["hosts"], finding["shared_parts"]) == (UNDER_LEAF_1, [{"kind": "switch", "name": "leaf-01"}])
    assert cli.json("audit", status=1)["fleet"][0]["incident"] == finding["incident"]
    cli("report", "--output", "fleet.html")
    page = (tmp_path / "fleet.html").read_text()
    assert "× leaf-01</a>" in page and "× leaf-00" not in page and "<b>r1</b>" in page
    cli("resolve", "leaf-01", "--reason", "a new switch")
    assert not named(fleet_status(nights.dataset))


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path / "results", monkeypatch, hosts=9, per_host=1)
    racks = [{"hosts": [f"gpu[{3 * n + 1}-{3 * n + 3}]"], "rack": f"r{n}", "switch": f"leaf-{n}"} for n in range(3)]
    save(site.dataset, config_layer("site.yaml", [*racks, {"hosts": ["gpu[4-6]"], "pdu": "p1"}]))
    return site


def slow_down(site, numbers, speed=0.7):
    site.speed = {f"GPU-gpu{n}-0": speed for n in numbers}


def test_a_rack_is_one_finding_in_every_command_and_makes_no_repeat_offenders(site):
    for _ in range(3):
        slow_down(site, [1, 2, 3])
        (finding,) = site.run().fleet
        assert (finding.part, finding.action, site.status().hosts_to_drain()) == ("r0", "inspect", site.hosts[:3])
        assert [(f.incident, f.verdict) for f in site.check("gpu2").fleet] == [(finding.incident, "fail")]
        slow_down(site, [])
        site.run()
    assert not site.troubles() and max(host.failures for host in site.status().hosts) == 1


def test_parts_that_cannot_be_told_apart_are_both_named_and_one_slow_host_is_its_own(site):
    slow_down(site, [1, 4, 5, 6])
    audit = site.run()
    assert [f.part for f in audit.fleet] == ["p1 or r1"]
    assert [d.findings[0].scope for d in audit.devices if d.host == "gpu1"] == ["device"]


def test_one_failure_in_a_rack_that_only_warns_is_its_own_and_drains_no_other(site):
    site.speed = {"GPU-gpu1-0": 0.6, "GPU-gpu2-0": 0.93, "GPU-gpu3-0": 0.93}
    assert [(f.part, f.verdict, f.hosts) for f in site.run().fleet] == [("r0", "warn", ["gpu2", "gpu3"])]
    assert site.status().hosts_to_drain() == ["gpu1"]


def test_two_bad_ports_do_not_blame_a_large_leaf_of_hosts_that_have_another_ports_leaf_too(site):
    entries = [{"hosts": ["gpu*"], "switch": "leaf-0"}, {"hosts": ["gpu*"], "port": "mlx5_3", "switch": "leaf-3"}]
    save(site.dataset, config_layer("site.yaml", entries))
    site.run()
    for host in ("gpu1", "gpu5"):
        site.drops[host] = 3
        site.check(host)
    assert named(site.status()) == {"gpu1 mlx5_0": "fail", "gpu5 mlx5_0": "fail"}


def test_hosts_that_are_absent_together_blame_their_pdu(tmp_path, cli):
    parquet.append(Dataset(cli.results), [row(n, 790, per_host=1) | {"host": f"h{n}"} for n in range(12)])
    config = "expect: [{hosts: 'h[0-15]', devices: 1}]\ntopology: [{hosts: 'h[12-15]', pdu: p3}]"
    (tmp_path / "site.yaml").write_text(config)
    (finding,) = cli.json("audit", "--config", "site.yaml", status=3)["fleet"]
    assert (finding["part"], finding["verdict"], len(finding["hosts"])) == ("p3", "untested", 4)
    assert "check its power" in finding["message"]


def test_a_fault_of_the_whole_fleet_is_no_racks(site):
    site.run()
    slow_down(site, range(1, 10))
    (finding,) = site.run().fleet
    assert not finding.blames and not site.status().hosts_to_drain()


def test_a_hot_rack_is_blamed_for_the_heat_of_its_cards():
    rows = [row(n, 600 if n // 2 in (4, 5, 6, 7) else 790, per_host=2) for n in range(32)]
    rows = [each | {"host": each["host"].replace("gpu-", "h"), "run_id": "simulated"} for each in rows]
    (finding,) = audited([each | {"temperature_c": 90 if each["value"] < 700 else 60} for each in rows], LAYERS).fleet
    assert finding.message.startswith("rack r1, which 4 hosts share: too hot; check its cooling.")


def test_a_host_that_stays_slow_once_its_rack_is_mended_has_its_own_fault(site):
    slow_down(site, [1, 2, 3])
    site.run()
    slow_down(site, [3])
    site.run(["gpu1", "gpu2", "gpu7", "gpu8"])
    assert [(f.part, f.hosts) for f in site.status().fleet] == [("r0", ["gpu3"])]
    assert not site.run().fleet and site.troubles() == {"gpu3": "fail"}


def test_links_that_drop_under_one_leaf_blame_it_and_repair_resets_no_host(site, monkeypatch):
    cluster = Cluster(site, monkeypatch)
    for host in site.hosts[:3]:
        site.drops[host] = 3
        site.check(host)
    assert named(site.status()) == {"leaf-0": "fail"}
    assert sorted(cluster.repair(3)) == [f"drain {host}" for host in site.hosts[:3]]
    site.wait(2 * DAY)
    for host in site.hosts[:3]:
        site.check(host)
    assert not site.troubles()
