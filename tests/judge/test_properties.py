"""What holds for any fleet. Each seed gives a small one, with a past, slow subjects and faults."""

import functools
import itertools
import random

import pytest

from orchestrator.model import VERDICTS
from tests.judge import fleets
from tests.judge.fleets import BURST, UNRATED, row

audit = functools.partial(fleets.audit, judge_history=False)

CASES = [
    (790, {"case_name": BURST}),
    (400, {"family": "kernels", "case_name": "own"}),
    (50, {"family": "mine", "case_name": "undeclared", "unit": "GB/s"}),
    (30e3, {"family": "train-torch", "case_name": "eager", "unit": "tokens/s"}),
    (470, {"family": "collectives", "case_name": "all-reduce-4-1024MiB", "unit": "GB/s"}),
]


def any_fleet(seed):
    chance = random.Random(seed)
    per_host, hosts, model = chance.choice([1, 2, 4]), chance.randint(1, 5), chance.choice(["H100-SXM", UNRATED])
    jitter, rows = chance.choice([0.002, 0.02]), []
    for run in [*range(chance.choice([0, 1, 2, 5])), 99]:
        for device in range(hosts * per_host):
            health = chance.choice([1, 1, 1, 0.97, 0.94, 0.89, 0.6]) if run == 99 else 1
            for rate, case in CASES:
                value, more = rate * health * chance.gauss(1, jitter), {"temperature_c": chance.choice([60, 60, 90])}
                rows.append(row(device, value, run, per_host, accelerator=model, **case | more))
    return chance, [r for r in rows if r["run_id"] == "r99"], [r for r in rows if r["run_id"] != "r99"]


def ranks(verdicts):
    return {name: -VERDICTS.index(verdict) for name, verdict in verdicts}


@pytest.mark.parametrize("seed", range(6))
def test_slowing_a_subject_never_improves_its_verdict_or_worsens_anothers(seed):
    chance, now, history = any_fleet(seed)
    # A host's all-reduce makes all of its devices unfit, so it is slowed with the host and not with a device.
    key = chance.choice(["device_id", "host"])
    subject, verdicts = chance.choice(now)[key], []
    for factor in (1, chance.uniform(0.9, 0.99), chance.uniform(0.2, 0.9)):
        chosen = (r[key] == subject and (key == "host" or r["family"] != "collectives") for r in now)
        result = audit(
            [r | {"value": r["value"] * factor} if c else r for r, c in zip(now, chosen, strict=True)], history
        )
        verdicts.append(
            ranks((getattr(s, key), s.verdict) for s in (result.hosts if key == "host" else result.devices))
        )
    for before, after in itertools.pairwise(verdicts):
        assert after[subject] >= before[subject]
        assert all(after[other] <= before[other] for other in before if other != subject)


@pytest.mark.parametrize("seed", range(10, 14))
def test_the_order_of_rows_and_the_names_of_hosts_change_nothing(seed):
    chance, now, history = any_fleet(seed)
    now += [chance.choice(now) | {"status": status, "message": "x"} for status in ("wrong", "unavailable", "ok")]
    result = audit(now, history)
    assert result == audit(chance.sample(now, len(now)), chance.sample(history, len(history)))

    names = {r["host"]: f"{chance.choice('az')}-{chance.random()}" for r in now}
    renamed = audit(*([r | {"host": names[r["host"]]} for r in rows] for rows in (now, history)))
    assert {d.device_id: d.verdict for d in renamed.devices} == {d.device_id: d.verdict for d in result.devices}
    assert renamed.hosts_to_drain() == sorted(names[host] for host in result.hosts_to_drain())
