"""`check`, `run`, `audit` and `status` are views of one memory."""

import contextlib
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.host_check.unjudged_runs import catch_up
from orchestrator.state.catch_up import Observer
from orchestrator.state.compacting import compact
from orchestrator.state.memory import Memory
from orchestrator.store import logs
from orchestrator.store.runs import Catalog
from tests.incidents.site import DAY, HOUR, RAILS, Run, Site, findings

CARD = "GPU-gpu1-0"


@pytest.fixture
def site(tmp_path, monkeypatch):
    return Site(tmp_path / "results", monkeypatch)


def test_a_check_during_a_run_does_not_clear_what_the_run_finds_later(site):
    run = Run(site)
    site.check("gpu1")
    site.log(CARD)
    run.measure()
    run.rows = [row | {"during_run": True} for row in run.rows]
    run.store()
    run.finish()
    assert (site.troubles(), site.status().hosts_to_undrain()) == ({"gpu1": "fail"}, [])


@pytest.mark.parametrize("ahead", [HOUR, 400 * DAY])
@pytest.mark.parametrize("failing", ["gpu1", "gpu2"])
def test_a_clock_that_is_ahead_hides_no_failure_there_or_elsewhere(site, ahead, failing):
    site.clocks["gpu1"] = ahead
    site.check("gpu1")
    site.clocks, site.rails_down[failing] = {}, {RAILS[0]}
    site.check(failing)
    assert site.status().hosts_to_drain() == [failing]


def test_a_run_that_goes_on_with_its_clock_behind_hides_no_failure(site):
    site.run()
    site.wrong.add(CARD)
    site.rails_down["gpu2"] = {RAILS[0]}
    run = Run(site, clock=-HOUR)
    run.measure()
    run.store()
    assert site.status().hosts_to_drain() == ["gpu1", "gpu2"]


@pytest.mark.parametrize("file_name", ["000000", "ffffff"])
@pytest.mark.parametrize("is_checked_between", [False, True])
def test_a_slow_reader_of_half_a_run_does_not_hide_what_the_whole_run_shows(
    site, monkeypatch, file_name, is_checked_between
):
    site.speed |= dict.fromkeys(site.cards["gpu1"], 0.88)  # which only its peers show
    run = Run(site)
    run.measure(["gpu1"])
    run.store()
    with monkeypatch.context() as patch:
        patch.setattr(Memory, "save", lambda _: True)
        Observer(slow_reader := Memory(site.dataset)).catch_up()
    run.measure(site.hosts[1:])
    run.store()
    run.finish()
    with monkeypatch.context() as patch:
        patch.setattr("secrets.token_hex", lambda _: file_name)
        logs.save(site.dataset, slow_reader.logs["gpu1"], slow_reader.logs["gpu1"].observations)
    if is_checked_between:
        assert site.check("gpu1").hosts_to_drain() == ["gpu1"]
    assert site.troubles() == {"gpu1": "fail"}


@pytest.mark.parametrize("goes_on_there", [False, True])
def test_a_check_during_which_a_run_ends_does_not_hide_what_the_whole_run_shows(site, monkeypatch, goes_on_there):
    site.speed |= dict.fromkeys(site.cards["gpu1"], 0.88)
    run = Run(site)
    run.measure(["gpu1"])
    run.store()

    def then_the_run_ends(*arguments):
        glanced = catch_up(*arguments)
        run.measure(site.hosts if goes_on_there else site.hosts[1:])
        run.store()
        run.finish()
        return glanced

    monkeypatch.setattr("tests.incidents.site.catch_up", then_the_run_ends)
    drained = site.check("gpu1").hosts_to_drain()
    assert site.troubles() == {"gpu1": "fail"}
    assert drained == ["gpu1"] or not goes_on_there


def test_a_command_that_is_killed_between_two_logs_leaves_no_verdict_on_half_a_run(site, monkeypatch):
    site.speed |= dict.fromkeys(site.cards["gpu4"], 0.88)
    run = Run(site)
    run.measure(["gpu4"])
    run.store()
    site.status()
    run.measure(site.hosts[:3])
    run.store()

    def save(dataset, log, *more, save=logs.save, **options):
        if log.host == "gpu4":
            raise KeyboardInterrupt
        save(dataset, log, *more, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(logs, "save", save)
        run.finish()
    assert site.troubles() == {"gpu4": "fail"}


def test_of_two_logs_of_a_run_only_the_one_that_goes_on_longer_counts(site):
    site.run()
    log = logs.load(site.dataset, "gpu1")
    (whole,) = log.observations
    before_its_rows = replace(whole, began_at=whole.began_at - 9, at=whole.began_at - 9, looked={})
    logs.save(site.dataset, logs.Log("gpu1"), [before_its_rows])
    assert logs.load(site.dataset, "gpu1").observations == [whole]


def test_accept_passes_over_a_run_that_has_not_reached_the_host_yet(site):
    site.speed[CARD] = 0.7
    run_id = site.run().run_id
    Run(site)
    accepted = site.accept(hosts=["gpu1"])
    assert (list(accepted.runs), accepted.retired) == ([run_id], ())


def test_the_prolog_fails_a_host_for_what_a_run_found_until_that_is_acknowledged(site):
    site.speed[CARD] = 0.7
    (found,) = site.run().reasons_to_drain().values()
    assert site.check("gpu1").reasons_to_drain()["gpu1"].incident == found.incident
    site.ack(found.incident)
    assert site.check("gpu1").exit_status() == 0


def test_the_prolog_only_warns_of_what_most_hosts_share(site):
    site.run()
    site.rails_down = {host: {RAILS[0]} for host in site.hosts}
    assert [site.check(host).exit_status() for host in site.hosts] == [1, 1, 0, 0]
    assert findings(site.check("gpu1"), "gpu1") == [("warn", "port-down")]
    assert (site.status().exit_status(), site.status().hosts_to_drain()) == (1, [])


def test_a_check_misses_the_rails_and_the_card_that_its_host_had(site):
    site.check("gpu1")
    site.rails_down["gpu1"] = set(RAILS[:2])
    site.cards["gpu1"].pop()
    assert findings(site.check("gpu1"), "gpu1") == [("fail", "port-down"), ("untested", "missing")]


def test_a_swapped_card_is_called_swapped_and_its_host_waits_for_a_run(site):
    site.speed[CARD] = 0.7
    site.run()
    site.swap("gpu1", 0)
    checked = site.check("gpu1")
    assert checked.hosts_to_drain() == ["gpu1"]
    assert not any("slow" in f.message.partition(".")[0] for device in checked.devices for f in device.findings)
    site.run(["gpu1"])
    assert site.status().hosts_to_undrain() == ["gpu1"]


def test_a_wrong_result_is_not_cleared_by_a_clean_night(site):
    site.wrong.add(CARD)
    site.run()
    site.wrong.clear()
    assert any("still keep gpu1 out of service" in note for note in site.run().notes)
    assert site.troubles() == {"gpu1": "fail"}
    site.resolve("gpu1")
    assert site.status().hosts_to_undrain() == ["gpu1"]


def test_a_flapping_link_outlasts_the_next_check(site):
    for _ in range(3):
        site.drops["gpu1"] = 1
        site.check("gpu1")
    assert site.check("gpu1").exit_status() == 1
    site.wait(DAY)
    assert site.check("gpu1").exit_status() == 0


def test_a_reset_card_needs_only_the_test_that_its_finding_names(site):
    site.log(CARD, 119)
    assert "check --active" in site.check("gpu1").reasons_to_drain()["gpu1"].ends_when
    assert [site.check("gpu1", active).exit_status() for active in (False, True, False)] == [1, 0, 0]


def test_audit_does_not_cover_an_acknowledged_fault_that_came_back(site):
    statuses = []
    for night, speed in enumerate((0.7, 0.7, 1, 0.7)):
        site.speed[CARD] = speed
        statuses.append(site.run().exit_status())
        if not night:
            site.ack("gpu1")
    assert statuses == [1, 0, 0, 1]


def test_accepting_a_new_driver_leaves_out_a_slow_card_unless_it_is_named(site):
    site.run()
    site.driver, site.speed = "580.2", {card: 0.96 for cards in site.cards.values() for card in cards} | {CARD: 0.76}
    site.run()
    assert site.accept().left_out == ("gpu1 GPU 0",)
    assert site.troubles() == {"gpu1": "fail"}
    site.accept(devices=["gpu1:0"])
    assert site.troubles() == {}


def test_a_harmless_event_does_not_explain_a_slow_card(site):
    site.speed[CARD] = 0.7
    site.log(CARD, 94)
    run = Run(site)
    run.measure()
    run.rows = [row | {"during_run": True} for row in run.rows]
    run.store()
    reason = run.finish().reasons_to_drain()["gpu1"]
    assert (reason.kind, reason.action != "none") == ("slow", True)


def test_fresh_checks_do_not_hide_old_benchmarks(site):
    site.run(["gpu1"])
    site.wait(10 * DAY)
    site.check("gpu1")
    (host,) = site.status().hosts
    assert (host.has_old_rates, round(host.rates_age_s / DAY), host.age_s < HOUR) == (True, 10, True)


def test_the_latest_run_is_never_a_check_while_there_is_a_run(site):
    site.speed[CARD] = 0.7
    run_id = site.run().run_id
    site.check("gpu2")
    assert (site.audit().run_id, site.audit().hosts_to_drain(), site.status().run_id) == (run_id, ["gpu1"], run_id)


@pytest.mark.parametrize("is_failing", [False, True])
def test_checks_that_find_nothing_new_add_no_file_but_show_a_sign_of_life(site, is_failing):
    site.rails_down["gpu1"] = set(RAILS[:is_failing])
    site.check("gpu1")
    files = len(site.dataset.files())
    for _ in range(20):
        site.wait(DAY)
        site.check("gpu1")
    assert (len(site.dataset.files()), len(Catalog(site.dataset).everything)) == (files, 1)
    assert site.status().hosts[0].age_s < HOUR


def test_naming_one_host_outright_accepts_no_failure_of_another_whose_cards_have_the_same_numbers(site):
    site.cards = {host: ["0", "1"] for host in site.hosts}
    run = Run(site)
    run.measure()
    run.rows = [row | {"value": 500.0} if row["host"] == "gpu1" and "value" in row else row for row in run.rows]
    run.store()
    run.finish()
    assert site.accept(hosts=["gpu*", "gpu4"]).left_out == ("gpu1",)
    assert site.troubles() == {"gpu1": "fail"}


@pytest.fixture
def shared_site(monkeypatch):
    """Which another user can reach, unlike pytest's folders."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        site = Site(Path(folder), monkeypatch)
        site.run()
        site.wait(DAY)
        yield site


@contextlib.contextmanager
def locked_out_of(path):
    mode, user = path.stat().st_mode, os.geteuid()
    path.chmod(0)
    os.seteuid(user or 4001)  # permissions do not bind root
    try:
        yield
    finally:
        os.seteuid(user)
        path.chmod(mode)


@pytest.mark.parametrize("name", ["lost+found", "_backup", "host=gpu1/_temporary", "_holds"])
def test_a_closed_folder_that_can_hold_no_evidence_is_ignored(shared_site, name):
    (shared_site.folder / name).mkdir(exist_ok=True)
    with locked_out_of(shared_site.folder / name):
        assert (shared_site.status().exit_status(), shared_site.check("gpu1").exit_status()) == (0, 0)


@pytest.mark.parametrize(
    "name", ["host=gpu1", "_events/host=gpu1", "_events", "_runs", "_decisions", "_repairs", "ann"]
)
def test_a_closed_folder_that_can_hold_evidence_is_named_and_hides_no_fault_for_good(shared_site, name):
    site = shared_site
    (site.folder / name).mkdir(exist_ok=True)
    site.speed[CARD], run = 0.7, Run(site)
    run.measure()
    run.store()
    with locked_out_of(site.folder / name):
        status = site.status()
        assert list(status.damaged_files) == list(site.audit().damaged_files) == [f"{name}/"]
        assert status.exit_status() and status.hosts_to_undrain() == []
        assert site.troubles() == {"gpu1": "untested" if "gpu1" in name else "fail"}
    assert (site.troubles(), site.status().damaged_files) == ({"gpu1": "fail"}, {})


def test_a_file_that_one_user_may_not_read_is_read_by_the_next(shared_site):
    site = shared_site
    site.speed[CARD], run = 0.7, Run(site)
    run.measure()
    run.store()
    (file,) = (site.folder / "host=gpu1").rglob(f"{run.record.run_id}*")
    with locked_out_of(file):
        assert site.status().exit_status() == 3
    assert (site.troubles(), site.status().damaged_files) == ({"gpu1": "fail"}, {})


def test_a_damaged_log_passes_no_host_and_compact_rebuilds_it(site):
    site.speed[CARD] = 0.7
    site.run()
    (log,) = (site.folder / "_events" / "host=gpu1").glob("*.json")
    log.write_text(log.read_text()[:100])
    assert site.troubles() == {"gpu1": "untested"}
    assert "compact" in "".join(site.status().damaged_files.values())
    compact(site.dataset)
    assert (site.troubles(), site.status().damaged_files) == ({"gpu1": "fail"}, {})


@pytest.mark.parametrize(("host_clock", "run_clock"), [(-HOUR, 0), (0, HOUR)])
def test_a_run_does_not_clear_what_a_check_found_while_it_went_on_whatever_the_clocks_say(site, host_clock, run_clock):
    site.clocks["gpu1"] = host_clock
    site.run()
    site.wait(DAY)
    run = Run(site, clock=run_clock)
    run.measure()
    run.store()
    site.log(CARD)
    site.check("gpu1")
    run.finish()
    site.wait(2 * HOUR)
    assert site.troubles() == {"gpu1": "fail"}


def test_outages_of_the_whole_fleet_stay_the_fleets_when_it_grows(tmp_path, monkeypatch):
    site = Site(tmp_path / "results", monkeypatch, hosts=7)
    for down in [{RAILS[0]}, set()] * 3:
        site.rails_down = dict.fromkeys(site.hosts, down)
        for host in site.hosts[:3]:
            site.check(host)
    site.wait(2 * DAY)
    for host in site.hosts[3:]:
        site.check(host)
    assert (site.troubles(), findings(site.check("gpu1"), "gpu1")) == ({}, [])


def test_accept_takes_a_loss_that_a_check_found_after_the_last_run(site):
    site.run()
    site.cards["gpu1"].pop()
    site.check("gpu1")
    site.accept(hosts=["gpu1"])
    assert site.check("gpu1").hosts_to_drain() == site.status().hosts_to_drain() == []


def test_accept_leaves_out_the_slow_link_of_a_device_that_it_leaves_out(site):
    def with_links(host, own_rows=site.rate_rows):
        link = {"family": "network", "case_name": "all-reduce", "unit": "GB/s", "subject": "link"}
        return own_rows(host) + [
            card
            | link
            | {"port": RAILS[n], "peer_host": peer, "peer_port": RAILS[n]}
            | {"value": 19.0 if n == 1 and "gpu2" in (host, peer) else 48.0}
            for n, card in enumerate(site.card_rows(host))
            for peer in site.hosts
            if peer != host
        ]

    site.rate_rows = with_links
    site.run()
    assert (site.accept().left_out, site.status().hosts_to_drain()) == (("gpu2 GPU 1",), ["gpu2"])
