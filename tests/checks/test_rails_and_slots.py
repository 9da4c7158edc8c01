"""Rails with nothing to compare, bonded ports, and PCIe slots that sysfs describes wrongly."""

import pytest

from orchestrator.host_check.command import check_host
from tests.checks.test_kernel_log import bandwidth
from tests.checks.trees import GPU, NIC, Tree

RAILS_DOWN = [("warn", "fabric ports", "inspect", "rails-down")]


def rails(tree, down, count=8):
    for number in range(count):
        tree.port(f"mlx5_{number}", state="1: DOWN" if number < down else "4: ACTIVE")
    return tree


def bond(tree, number, states=("up", "up")):
    """A card whose two ports are one adapter, on its first function."""
    names = [f"eth{number}{function}" for function in (0, 1)]
    tree.write(f"sys/class/net/bond{number}/bonding/slaves", " ".join(names))
    for function, (name, state) in enumerate(zip(names, states, strict=True)):
        card = f"sys/bus/pci/devices/0000:5{number}:00.{function}"
        tree.function([card.rpartition("/")[2]], NIC, **{f"net/{name}/bonding_slave/mii_status": state})
        tree.link(f"sys/class/net/{name}", f"{card}/net/{name}")
        tree.link(f"sys/class/net/{name}/master", f"sys/class/net/bond{number}")
        tree.link(f"sys/class/net/{name}/device", card)
    tree.port(f"mlx5_bond_{number}", layer="Ethernet", address=f"0000:5{number}:00.0")


@pytest.mark.parametrize("down", [4, 8])
def test_half_or_all_of_the_rails_down_since_boot_is_a_warning(tree, down):
    assert rails(tree, down).faults() == RAILS_DOWN


def test_rails_may_be_down_by_declaration_and_so_may_each_cards_second_port(tree, tmp_path):
    assert rails(Tree(tmp_path / "declared"), 4).faults(ports=4) == []
    for card in range(4):
        for function, state in enumerate(["4: ACTIVE", "1: DOWN"]):
            tree.function([address := f"0000:2{card}:00.{function}"], NIC)
            tree.port(f"mlx5_{2 * card + function}", address=address, state=state)
    assert tree.faults() == []


@pytest.mark.parametrize(
    ("fleet", "verdict"),
    [([4], "warn"), ([0, 4], "warn"), ([4, 4, 4], "pass"), ([0, 0, 4], "fail"), ([8, 8, 8], "warn")],
)
def test_like_hosts_settle_whether_rails_should_be_up(tmp_path, fleet, verdict):
    for number, down in enumerate(fleet):
        tree = rails(Tree(tmp_path / str(number)), down)
        tree.write("etc/hostname", f"node-{number}")
        (host,) = check_host(tree.root, results=str(tmp_path / "results")).audit.hosts
    assert host.verdict == verdict and {finding.verdict for finding in host.findings} <= {verdict}


def test_half_a_bond_fails_beside_whole_ones_and_warns_alone(tree):
    bond(tree, 1, ("up", "down"))
    assert tree.faults() == [("warn", "mlx5_bond_1", "inspect", "bond-degraded")]
    bond(tree, 2)
    bond(tree, 3)
    assert tree.faults() == [("fail", "mlx5_bond_1", "inspect", "bond-degraded")]


def test_a_bonded_card_in_a_narrow_slot_is_no_fault_on_either_function(tree):
    bond(tree, "e")
    line = bandwidth("mlx5_core", "32.0 GT/s PCIe x8", "32.0 GT/s PCIe x16")
    tree.as_this_machine().log(line, line.replace("5e:00.0", "5e:00.1"))
    assert tree.faults() == []


def guest(tree, *links):
    """Each GPU is below one of QEMU's root ports."""
    tree.write("sys/class/dmi/id/sys_vendor", "QEMU")
    for number, link in enumerate(links, 1):
        tree.function([port := f"0000:00:0{number}.0"], (0x1B36, 0x060400), link=(16, 16), best=(16, 32))
        tree.function([port, f"0000:0{number}:00.0"], GPU, link=link)
    return tree


def test_a_virtual_machines_port_does_not_stand_for_the_slot(tree):
    assert guest(tree, (32, 16), (2.5, 16)).faults(pcie_generation=5, pcie_width=16) == []
    assert guest(tree, (32, 16), (32, 8)).faults() == [("fail", "0000:02:00.0", "inspect", "pcie-narrow")]
    assert {(verdict, cause) for verdict, *_, cause in guest(tree, (32, 8), (32, 8)).faults()} == {
        ("warn", "pcie-slot")
    }
    assert tree.faults(pcie_width=8) == []


def test_a_gpu_below_graces_root_port_may_have_one_lane(tree):
    tree.function(["0009:00:00.0"], (0x10DE, 0x060400), link=(16, 1))
    tree.function(["0009:00:00.0", "0009:01:00.0"], GPU, link=(16, 1))
    assert tree.faults() == []
