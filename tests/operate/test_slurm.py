"""`repair` and clusters/slurm-nightly.sh under a real Slurm."""

import json
import shlex
import shutil
import subprocess
import sys
from datetime import UTC, datetime

import pandas as pd

from tests.hosts import FIRST_QUEUE, require
from tests.judge import fleets
from tests.slurm import slurm  # noqa: F401
from tests.state.nights import Fleet
from tests.support import PROJECT, SCRIPTED, eventually

pytestmark = FIRST_QUEUE
SCRIPT = PROJECT / "clusters" / "slurm-nightly.sh"
AWKWARD = 'it\'s "hot", $(touch /tmp/ran) `touch /tmp/ran` a\\b State=DOWN\nnext line "é"'
IN_SERVICE = ("idle", "none")
HOOK = PROJECT / "clusters" / "slurm-check.sh"
OFF_THE_BUS = "4,900,5000000,-;NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"
# All that Slurm and a check see of a boot. What is in `after-boot` is logged again.
REBOOT = """#!/bin/sh
export PATH=/usr/sbin:/usr/bin
cd /etc/slurm && echo >>boots && cat after-boot >kmsg && cat /proc/sys/kernel/random/uuid >boot_id
setsid sh -c 'pkill -x slurmd; sleep 2; while pgrep -x slurmd; do sleep 1; done; slurmd -b' >/dev/null 2>&1 &
"""
CONFIG = f"""
families: [health, {SCRIPTED}]
scripted: {{steps: [ok, pair]}}
audit: {{fail_below: 0.99, warn_below: 0.99, past_warn_below: 0.99, shared_fail_below: 0.99, suspect_above_peers: 99}}
"""


class Site:
    """Nodes that share a dataset and a token, and that can be logged in to and rebooted."""

    def __init__(self, slurm, *names, **settings):  # noqa: F811
        require("sshd", "ssh", "pkill")
        self.slurm, self.results, self.config = slurm, slurm.network.folder / "results", slurm.network.folder / "config"
        self.results.mkdir()
        self.config.write_text(CONFIG)
        slurm.network.lacks.append("torch")
        hosts = [slurm.add(name) for name in names]
        addresses = "".join(f"{host.address} {host.name}\n" for host in hosts)
        for host in hosts:
            files = {"kmsg": "", "after-boot": "", "boots": "", "boot_id": f"first-of-{host.name}", "reboot": REBOOT}
            for name, text in (files | {"fleetmark.env": f"FLEETMARK_PYTHON={sys.executable}"}).items():
                (host.slurm_folder / name).write_text(text)
            host.run(f"""set -e; cd /etc/slurm; chmod +x reboot; printf %s {shlex.quote(addresses)} >>/etc/hosts
                mount --bind kmsg /dev/kmsg; mount --bind boot_id /proc/sys/kernel/random/boot_id
                mkdir ~/.ray; echo token >~/.ray/auth_token""")
            host.start_sshd()
        slurm.start(RebootProgram="/etc/slurm/reboot", **settings)
        self.ssh = f"ssh -i {slurm.network.ssh_key()} -o StrictHostKeyChecking=no -o LogLevel=ERROR"

    def file(self, node, name):
        return self.slurm.nodes[node].slurm_folder / name

    def command(self, *options):
        given = ["--results", self.results, "--config", self.config, "--max-out=100%", "--format=json", *options]
        command = ["env", f"FLEETMARK_SSH={self.ssh}", "fleetmark", "repair", "--scheduler=slurm", *given]
        return shlex.join(map(str, command))

    def repair(self, *options):
        """The steps that it has taken, by node."""
        print(output := self.slurm.run(self.command(*options)))
        told = json.loads(output)
        return {name: [t["step"] for t in told if t["node"] == name] for name in {each["node"] for each in told}}


def test_a_node_comes_back_by_a_reboot_and_a_load_test_unless_its_fault_survives(slurm):  # noqa: F811
    site = Site(slurm, "login", "cured", "broken", Prolog=HOOK, ReturnToService=2)
    for name in ("cured", "broken"):
        site.file(name, "kmsg").write_text(OFF_THE_BUS)
    site.file("broken", "after-boot").write_text(OFF_THE_BUS)
    slurm.nodes["broken"].run(f"fleetmark check --results {site.results}; test $? = 1")
    assert site.repair("--dry-run") == {"broken": ["drain"]}
    assert slurm.states()["broken"] == IN_SERVICE
    with site.file("cured", "fleetmark.env").open("a") as settings:
        settings.write(f"\nFLEETMARK_OPTIONS='--results {site.results}'")
    slurm.submit("cured", "true")
    assert eventually(lambda: slurm.states()["cured"][0] == "drained", 60)  # by its prolog

    assert site.repair() == {"broken": ["drain"], "cured": ["drain"]}
    twice = site.command("--allow=reboot")
    assert slurm.run(f"{twice} & {twice}; wait").count('"step": "reboot"') == 2
    is_back = eventually(lambda: "REBOOT" not in slurm.run("scontrol show nodes"), 60)
    assert is_back and [slurm.states()[name][0] for name in ("cured", "broken")] == ["drained", "drained"]

    assert site.repair("--allow=reboot") == {"broken": ["test", "test"], "cured": ["test", "test", "resume"]}
    assert site.repair("--allow=reboot") == {"broken": ["person"]}
    assert slurm.states()["cured"][1] == "none" and slurm.states()["broken"][0] == "drained"
    assert [site.file(name, "boots").read_text() for name in ("cured", "broken")] == ["\n", "\n"]


def test_a_link_that_failed_is_tested_with_a_node_in_service(slurm):  # noqa: F811
    site = Site(slurm, "partner", "drained")
    model = json.loads(slurm.run("fleetmark check --format=json"))["devices"][0]["accelerator"]
    shared = {"run_id": "night", "measured_at": datetime.now(UTC), "accelerator": model, "device_kind": "cpu"}
    shared |= {"family": "scripted", "case_name": "0-ok", "status": "ok", "message": "", "value": 1.0, "unit": "GB/s"}
    rows = [shared | {"host": name, "device_id": f"{name}:cpu"} for name in slurm.nodes]
    down = {"case_name": "1-pair", "status": "error", "message": "it is down", "part": "network", "value": None}
    down |= {"subject": "link", "peer_host": "partner", "severity": "fail", "cause": "port-down", "action": "inspect"}
    fleets.store(site.results, [*rows, rows[1] | down])
    assert site.repair() == {"drained": ["drain"]}
    slurm.run(f"fleetmark resolve drained --reason 'new cable' --results {site.results}")
    try:
        assert site.repair() == {"drained": ["test", "test", "resume"]}
    finally:
        print(slurm.run("cat ~/fleetmark-repair-*.log || true"))
    links = pd.read_parquet(site.results).query("case_name == '1-pair' and status == 'ok'")
    assert sorted(zip(links.host, links.peer_host, strict=True)) == [("drained", "partner"), ("partner", "drained")]
    assert eventually(lambda: not any(host.processes("raylet") for host in slurm.nodes.values()))


def nightly(slurm, step, results, status=0, script=SCRIPT, **settings):  # noqa: F811
    settings = {"python": sys.executable, "results": results} | settings
    variables = [f"FLEETMARK_{name.upper()}={value}" for name, value in settings.items()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = slurm.controller.start(f"{shlex.join(['env', *variables, str(script)])} {step}", "/tmp", **pipes)
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, f"{out}\n{err}"
    return out, err


def test_it_drains_up_to_its_share_and_leaves_alone_what_another_has_drained(slurm):  # noqa: F811
    fleet = Fleet(slurm.network.folder / "results", hosts=0, days_ago=1)
    nodes = ["gpu1", "gpu2", "gpu3", "gpu4"]
    fleet.hosts = [f"{name}.example.org" for name in (*nodes, "gpu5", "gpu6", "gpu7", "gpu8")]
    fleet.cards = {(host, 0): f"GPU-{host}" for host in fleet.hosts}
    for name in nodes:
        slurm.add(name)
    slurm.start()
    slurm.run("scontrol update NodeName=gpu1 State=DRAIN Reason=new-fans")
    fleet.check()
    fleet.check(fleet.hosts[:3], status="wrong", message=AWKWARD)
    out, err = nightly(slurm, "apply", fleet.folder, 1, max_drained_percent=25)
    assert out.startswith("gpu1 leave: someone else")
    assert err.startswith("gpu3 alert: it fails and STAYS IN SERVICE, since --max-out lets no more than 1 be out")
    states = slurm.states()
    state, reason = states.pop("gpu2")
    assert state == "drained" and reason.startswith("fleetmark: ") and AWKWARD.replace("\n", " ") in reason
    assert states == {"gpu1": ("drained", "new-fans"), "gpu3": IN_SERVICE, "gpu4": IN_SERVICE}
    slurm.run("test ! -e /tmp/ran")


def test_the_nightly_audit_takes_the_idle_nodes_and_those_that_fleetmark_has_drained(slurm):  # noqa: F811
    for name in ("idle", "ours", "of-0-2", "theirs"):
        slurm.add(name)
    slurm.start()
    for name, reason in {"ours": "fleetmark: wrong", "of-0-2": "fleetmark-nightly: slow", "theirs": "fans"}.items():
        slurm.run(f"scontrol update NodeName={name} State=DRAIN Reason='{reason}'")
    scripts = shutil.copytree(SCRIPT.parent, slurm.network.folder / "clusters")
    (scripts / "slurm-audit.sh").write_text(
        '#!/bin/sh\necho $SLURM_JOB_NODELIST $FLEETMARK_DRAINED_HOSTS "$@"\necho job $SLURM_JOB_ID: audit ended with 1'
    )
    assert "is not there" in nightly(slurm, "measure", scripts / "absent", status=2)[1]
    nightly(slurm, "measure", "/tmp", script=scripts / SCRIPT.name, run_options="--preset quick")
    given = slurm.run("head -n 1 ~/fleetmark-nightly.log")
    assert given == "idle of-0-2,ours --results /tmp --preset quick\n"
