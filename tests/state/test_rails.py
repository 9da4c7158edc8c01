"""Rails that have been down since boot, which only like hosts can show up."""

from orchestrator.host_check.command import check_host
from orchestrator.plan.overrides import Overrides
from orchestrator.state import deciding
from orchestrator.state.now import fleet_status, remember
from orchestrator.store.dataset import Dataset
from tests.checks.trees import Tree
from tests.judge.fleets import audit, row

PORTS = {"family": "health", "case_name": "ports", "unit": None, "subject": "host", "per_host": 1}


def test_a_run_fails_the_host_that_has_more_rails_down_than_most_of_its_like():
    def read(host, model, down, fitted=8):
        names = ",".join(f"mlx5_{n}" for n in range(down))
        return row(host, None, accelerator=model, rails=fitted, rails_down=names, **PORTS)

    down = {"all": [8, 0, 0], "one more": [5, 4, 4], "two designs": [4, 4, 0, 0], "declared": [4, 0, 0]}
    rows = [read(10 * n + m, model, its) for n, model in enumerate(down) for m, its in enumerate(down[model])]
    rows.append(read(9, "all", 2, fitted=4))
    rows += [row(int(each["host"][4:]), 790, per_host=1, accelerator=each["accelerator"]) for each in rows]
    assert audit(rows, expect=[{"hosts": "gpu-30", "ports": 4}]).hosts_to_drain() == ["gpu-0", "gpu-10"]


def test_status_compares_the_checks_of_single_hosts(tmp_path):
    def check(host, down=0):
        tree = Tree(tmp_path / host)
        tree.write("etc/hostname", host)
        for n in range(4):
            tree.port(f"mlx5_{n}", state="1: DOWN" if n < down else "4: ACTIVE")
        tree.port("mlx5_9", state="1: DOWN" if host == "b" else "4: ACTIVE", model="MT4125", layer="Ethernet")
        assert not check_host(tree.root, results=dataset.location).trouble

    def lists():
        status = fleet_status(dataset)
        return [[f.part for f in h.findings] for h in status.hosts if h.verdict != "pass"], status.hosts_to_undrain()

    dataset = Dataset(str(tmp_path / "results"))
    for host, down in (("a", 2), ("b", 0), ("c", 0)):
        check(host, down)
    assert lists() == ([["mlx5_0", "mlx5_1"]], [])
    deciding.acknowledge(remember(dataset), "a", "cables are ordered", None, None, Overrides())
    check("a", 2)
    assert lists() == ([], [])
    check("a")
    assert lists() == ([], ["a"])
    check("b", 2)
    assert lists()[0] == [["mlx5_0", "mlx5_1"]]
    check("c", 2)  # most are like this now, but each of them has had those rails up
    assert lists()[0] == [["mlx5_0", "mlx5_1"]] * 2
