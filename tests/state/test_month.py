from tests.state.nights import Fleet

ODD, EVEN = ["gpu001", "gpu003", "gpu005"], ["gpu002", "gpu004", "gpu006"]


def test_status_is_right_throughout_a_month(tmp_path):
    fleet = Fleet(tmp_path)

    def days(first, last, troubles, drain=(), undrain=(), hosts=None):
        """With a run on the first and on the last of them."""
        for fleet.day in sorted({first, last}):
            fleet.run(hosts)
            status = fleet.status()
            seen = {host.host: host.verdict for host in status.hosts if host.verdict != "pass"}
            assert (seen, status.hosts_to_drain(), status.hosts_to_undrain()) == (troubles, [*drain], [*undrain]), (
                fleet.day
            )
        return status

    days(1, 2, {})
    days(3, 3, {}, hosts=EVEN)

    fleet.speed["GPU-gpu003-2"] = 0.8
    days(4, 4, {"gpu003": "fail"}, ["gpu003"], hosts=ODD)
    failed_at = fleet.now
    fleet.check()
    status = days(5, 5, {"gpu003": "fail"}, ["gpu003"], hosts=EVEN)
    (finding,) = status.devices[0].findings
    assert (finding.kind, finding.part, finding.since, status.exit_status()) == ("slow", "GPU 2", failed_at, 1)

    fleet.ack("gpu003:2", days=2.5)
    status = days(6, 7, {})
    assert [(f.acknowledged, f.since) for d in status.devices for f in d.findings] == [(True, failed_at)]
    days(8, 8, {"gpu003": "fail"}, ["gpu003"])

    fleet.cards["gpu003", 2] = "GPU-spare"
    fleet.check(["gpu003"])
    days(9, 9, {"gpu003": "fail"}, ["gpu003"], hosts=EVEN)  # nobody has measured the new card
    status = days(10, 12, {}, undrain=["gpu003"])
    assert {device.device_id for device in status.devices} == set(fleet.cards.values())

    fleet.driver, fleet.driver_speed = "580.2", 0.88
    fleet.day = 13
    fleet.run()
    status = fleet.status()
    assert ([finding.hosts for finding in status.fleet], status.hosts_to_drain()) == ([fleet.hosts], [])
    assert "pass" not in {host.verdict for host in status.hosts}
    fleet.accept()
    assert fleet.troubles() == {}
    back = ["gpu003"]  # a drop that comes with other software only warns, so no other host has ever failed
    days(14, 17, {}, undrain=back)

    fleet.speed["GPU-gpu003-0"] = 0.85
    back.remove("gpu003")
    status = days(18, 19, {"gpu003": "fail"}, ["gpu003"], back)
    assert max(status.hosts, key=lambda host: host.failures).host == "gpu003"
    fleet.speed.clear()
    back = sorted([*back, "gpu003"])
    days(20, 21, {}, undrain=back)

    answering = fleet.hosts[:-1]
    days(22, 27, {}, undrain=back, hosts=answering)
    status = days(28, 30, {"gpu006": "untested"}, undrain=[h for h in back if h != "gpu006"], hosts=answering)
    assert ([host.host for host in status.hosts if host.is_silent], status.exit_status()) == (["gpu006"], 3)
    fleet.accept(hosts=["gpu006"])
    assert [host.host for host in fleet.status().hosts if host.verdict == "pass"] == answering
    assert fleet.status().exit_status() == 0
