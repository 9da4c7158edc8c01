"""The metrics, the rules and the dashboard, with the real promtool, node_exporter and Prometheus."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from orchestrator.report.prometheus import KINDS, metrics
from tests.operate.watched import Host
from tests.state.nights import Fleet
from tests.support import FAKES, PROJECT, eventually, read_until

CLUSTERS = PROJECT / "clusters"
AWKWARD_HOST = 'rack "7"\\é'
OFF_THE_BUS = "4,900,5000000,-;NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"

pytestmark = pytest.mark.xdist_group("textfiles")  # so that they are written once


def require(*programs):
    if lacking := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(lacking)}, from Debian's prometheus and prometheus-node-exporter")


def write_metrics(*arguments, python=sys.executable):
    command = [CLUSTERS / "write-metrics.sh", *arguments]
    return subprocess.run(command, env=os.environ | {"FLEETMARK_PYTHON": python}, capture_output=True).returncode


@pytest.fixture(scope="module")
def textfiles(tmp_path_factory):
    """Of a fleet with a repeat offender, a silent host and a shared warning, and of a check that fails."""
    folder, root = tmp_path_factory.mktemp("textfiles"), tmp_path_factory.mktemp("root")
    fleet = Fleet(tmp_path_factory.mktemp("results"), per_host=2, days_ago=10)
    fleet.cards[AWKWARD_HOST, 0] = "GPU-awkward"
    fleet.run([AWKWARD_HOST])
    fleet.day = 9
    for speed in (0.5, 1, 0.5):
        fleet.speed["GPU-gpu003-1"] = speed
        fleet.run()
    fleet.check(severity="warn", cause="persistence", message="persistence mode is off", action="fix-config")
    (root / "dev").mkdir()
    (root / "dev/kmsg").write_text(OFF_THE_BUS)
    assert write_metrics(folder, "status", "--results", fleet.folder) == 0
    assert write_metrics(folder, "check", "--root", root) == 0
    return folder


@pytest.mark.parametrize("command", ["status", "check"])
def test_promtool_accepts_the_metrics(textfiles, command):
    require("promtool")
    text = (textfiles / f"fleetmark-{command}.prom").read_text()
    assert re.search(r"^fleetmark_host_drain\{.*\} 1$", text, re.MULTILINE)
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_each_alert_fires_and_ends_when_it_should():
    require("promtool")
    cases = Path(__file__).with_name("rules-test.yaml")
    subprocess.run(["promtool", "test", "rules", cases], check=True)
    alerts = re.findall(r"alert: (\w+)", (CLUSTERS / "prometheus-rules.yaml").read_text())
    assert set(alerts) == set(re.findall(r"alertname: (\w+)", cases.read_text()))


def test_a_command_that_gives_no_verdict_leaves_the_old_file(tmp_path):
    (old := tmp_path / "fleetmark-status.prom").write_text("old")
    assert write_metrics(tmp_path, "status", "--max-age", "soon") == 2
    assert write_metrics(tmp_path, "status", python="false") == 2
    assert (list(tmp_path.iterdir()), old.read_text()) == ([old], "old")


def test_a_swapped_card_keeps_its_series(tmp_path):
    def series():
        lines = metrics(fleet.status(), "status").splitlines()
        return dict(line.rsplit(" ", 1) for line in lines if line.startswith(("fleetmark_rate{", "fleetmark_device")))

    fleet = Fleet(tmp_path, hosts=3, per_host=2)
    fleet.speed["GPU-gpu001-0"] = 0.5
    fleet.run()
    before = series()
    fleet.cards["gpu001", 0] = "GPU-new"
    fleet.run()
    after = series()
    assert after.keys() == before.keys()
    assert min(float(value) for name, value in after.items() if name.startswith("fleetmark_rate")) > 700


def test_a_host_whose_silence_is_acknowledged_raises_no_alert(tmp_path):
    fleet = Fleet(tmp_path, hosts=2, per_host=1)
    fleet.check()
    fleet.day = 8
    fleet.ack("gpu001")
    assert re.findall(r'host_silent\{.*host="(\w+)"\} 1', metrics(fleet.status(), "status")) == ["gpu002"]


def test_each_kind_of_finding_and_each_metric_is_in_the_manual(textfiles):
    table = (PROJECT / "docs/verdicts.md").read_text().partition("Findings (their `kind`)")[2].partition("\n\n")[0]
    kinds = {kind for row in table.splitlines()[2:] for kind in re.findall(r"`(\w+)`", row.split("|")[2])}
    assert {"wrong", "odd"} < kinds <= KINDS
    names = re.findall(r"# TYPE (\w+)", (textfiles / "fleetmark-status.prom").read_text())
    assert set(names) == set(re.findall(r"\| `(fleetmark_\w+)`", (PROJECT / "docs/monitoring.md").read_text()))


@contextlib.contextmanager
def serving(*command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with subprocess.Popen([*command, f"--web.listen-address={address}"]) as process:
        try:
            yield address
        finally:
            process.kill()


def query(address, expression):
    url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
    with contextlib.suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
        return json.load(answer)["data"]["result"]
    return []


@pytest.fixture
def watch(cli):
    """The address of a `watch` on a host that has lost a GPU. It must end well when systemd stops it."""
    host = Host(cli.folder / "tree")
    host.xid(79)
    host.count("mlx5_0", "port_xmit_data", 0)
    cli.results.mkdir()
    cli.env |= host.variables | {"PYTHONPATH": str(FAKES)}
    quickly = "from orchestrator.operate.watch import service as s; s.SAMPLE_S = 1; import orchestrator.cli.app as a"
    command = [sys.executable, "-c", f"{quickly}; a.start()", "watch", "--root", host.root, "--listen", "127.0.0.1:0"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=cli.folder, env=cli.env, text=True, **streams) as process:
        try:
            yield re.search(r"http://(\S+)/metrics", read_until(process, "Xid 79"))[1]
            assert "another `watch`" in cli("watch", "--root", host.root, status=2).stderr
        finally:
            process.terminate()
    assert process.returncode == 0


def test_prometheus_scrapes_both_files_and_watch_and_each_query_of_the_dashboard_has_data(textfiles, watch, tmp_path):
    require("prometheus", "prometheus-node-exporter")
    only = ["--collector.disable-defaults", "--collector.textfile", f"--collector.textfile.directory={textfiles}"]
    config, dashboard = tmp_path / "config.yaml", json.loads((CLUSTERS / "grafana-dashboard.json").read_text())
    with serving("prometheus-node-exporter", *only) as exporter:
        settings = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(CLUSTERS / "prometheus-rules.yaml")],
            "scrape_configs": [
                {"job_name": job, "static_configs": [{"targets": [target]}]}
                for job, target in (("node", exporter), ("watch", watch))
            ],
        }
        config.write_text(json.dumps(settings))
        with serving("prometheus", f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data") as server:

            def values(label, expression):
                return {each["metric"][label] for each in query(server, expression)}

            assert eventually(lambda: len(values("alertname", 'ALERTS{alertstate="firing"}')) >= 3, 60)
            assert eventually(lambda: "node-1" in values("host", 'ALERTS{alertname="FleetmarkHostFails"}'))
            assert eventually(lambda: query(server, "fleetmark_gpu_sm_active_ratio"))
            assert eventually(lambda: query(server, "fleetmark_port_sent_bytes_per_second"))
            assert query(server, "node_textfile_scrape_error == 0")
            written = [line for path in textfiles.iterdir() for line in path.read_text().splitlines() if line[0] != "#"]
            assert len(query(server, '{__name__=~"fleetmark_.*", job="node"}')) == len(written)
            assert values("host", 'ALERTS{alertname="FleetmarkHostSilent"}') == {AWKWARD_HOST}
            assert values("host", 'fleetmark_host_drain{source="status"} == 1') == {"gpu003"}

            for panel in dashboard["panels"]:
                for target in panel["targets"]:
                    assert query(server, target["expr"].replace("$host", ".*").replace("$family", "gemm")), panel
            for variable in dashboard["templating"]["list"][1:]:
                name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
                assert values(label, name)
