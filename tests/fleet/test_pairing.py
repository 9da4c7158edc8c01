from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.fleet.pairing import Trial, good_hosts, is_bystander, next_round


def play(count, rate_of, away=()):
    hosts, trials, rounds = [f"h{n}" for n in range(count)], [], 0
    while pairs := next_round(hosts, trials, 0.9):
        assert len({host for pair in pairs for host in pair}) == 2 * len(pairs)
        trials += [Trial(p, None if set(p) & set(away) else rate_of(p), frozenset(p) & frozenset(away)) for p in pairs]
        rounds += 1
    return hosts, trials, rounds


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.data(), st.integers(3, 40), st.sampled_from([None, 20.0]))
def test_exactly_the_hosts_at_fault_are_blamed(data, count, bad_rate):
    bad = data.draw(st.sets(st.sampled_from([f"h{n}" for n in range(count)]), max_size=max(1, count // 4)))
    hosts, trials, rounds = play(count, lambda pair: bad_rate if bad & set(pair) else 100.0)
    good = good_hosts(trials, 0.9)
    assert good == set(hosts) - bad and rounds <= 4
    spoiled = [(host, trial) for trial in trials if trial.rate != 100 for host in trial.pair]
    blamed = [host for host, trial in spoiled if not is_bystander(host, trial, good)]
    assert set(blamed) == bad and all(blamed.count(host) >= 2 for host in bad)


def test_a_healthy_fleet_takes_one_round_side_by_side():
    _, trials, rounds = play(64, lambda pair: 100.0)
    assert (len(trials), rounds) == (32, 1)


def test_a_network_that_fails_everywhere_is_not_tried_for_ever():
    _, trials, rounds = play(64, lambda pair: None)
    assert (len(trials), rounds) == (64, 2)


def test_the_partner_of_a_host_that_stays_away_gets_another():
    hosts, trials, _ = play(6, lambda pair: 100.0, away=["h1"])
    assert good_hosts(trials, 0.9) == set(hosts) - {"h1"}
