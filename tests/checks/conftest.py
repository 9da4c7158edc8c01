import json

import pytest

from orchestrator.checks.judging import counters_of, judge_host
from orchestrator.checks.reading import read_again
from orchestrator.hardware import nvidia, nvidia_health
from orchestrator.plan.expect import Expected
from tests.checks.trees import GPU, HEALTHY, Tree, summary
from tests.fakes import pynvml


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "tree")


@pytest.fixture
def host(tree, monkeypatch):
    """Gives the faults of four GPUs, of which GPU 2 differs as told. `others` says how more of them do, by number."""
    for module in (nvidia, nvidia_health):
        monkeypatch.setattr(module, "pynvml", pynvml)

    tree.write("dev/kmsg", "")

    def faults(change, of_all=(), count=4, limit_s=15, others=(), **expect):
        cards = [HEALTHY | dict(of_all) | {"uuid": f"GPU-{n}", "address": f"0000:{n}b:00.0"} for n in range(count)]
        cards[min(2, count - 1)] |= change
        for number, own in dict(others).items():
            cards[number] |= own
        monkeypatch.setenv("FAKE_GPUS", json.dumps(cards))
        for card in cards:
            tree.function([card["address"]], GPU)
        before = tree.as_this_machine().read(limit_s=limit_s)
        expected = Expected(hosts="*", **expect) if expect else None
        return summary(judge_host(read_again(before, tree.root), counters_of(before), expected and expected.declared()))

    return faults
