"""A real Slurm on test hosts. Import the fixture `slurm`, and mark the test with FIRST_QUEUE."""

import os
import shlex

import pytest

from tests.hosts import Network, require
from tests.support import eventually

_CONFIG = """\
ClusterName=test
SlurmctldHost={controller.name}({controller.address})
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation=/tmp/slurm-state
SlurmdSpoolDir=/tmp/slurm-spool
SlurmctldLogFile=/tmp/slurmctld.log
SlurmdLogFile=/tmp/slurmd.log
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    """`add` the nodes, and then `start`. The first node is also the controller."""

    def __init__(self, network):
        self.network, self.nodes = network, {}

    @property
    def controller(self):
        return next(iter(self.nodes.values()))

    def add(self, name, gpus=0, **options):
        """Takes the options of Network.add. The host's `slurm_folder` is its own /etc/slurm."""
        host = self.nodes[name] = self.network.add(name, **options)
        host.slurm_folder = host.home / "slurm"
        host.slurm_folder.mkdir()
        host.gres = f"Gres=gpu:mi300x:{gpus}" if gpus else ""
        files = ("/dev/null", "/dev/zero", "/dev/full")[:gpus]  # Slurm takes any device for a GPU
        (host.slurm_folder / "gres.conf").write_text("".join(f"Name=gpu Type=mi300x File={f}\n" for f in files))
        host.run(f"mount --bind {host.slurm_folder} /etc/slurm")
        return host

    def start(self, **settings):
        """`settings` are more lines of slurm.conf."""
        lines = [f"NodeName={host.name} NodeAddr={host.address} CPUs=1 {host.gres}" for host in self.nodes.values()]
        lines += [f"{key}={value}" for key, value in settings.items()]
        key = os.urandom(64)
        for host in self.nodes.values():
            config = "\n".join([*lines, _CONFIG.format(controller=self.controller)])
            (host.slurm_folder / "slurm.conf").write_text(config)
            (host.slurm_folder / "munge.key").write_bytes(key)
            files = "--key-file=/etc/slurm/munge.key --log-file=/tmp/munged.log --seed-file=/tmp/munged.seed"
            host.run(f"mkdir -p /run/munge /tmp/slurm-state /tmp/slurm-spool && munged --force {files}")
        self.run("slurmctld")
        for host in self.nodes.values():
            host.run("slurmd")
        is_up = eventually(lambda: not any(state.startswith("unk") for state, _ in self.states().values()), 40)
        assert is_up, self.run("cat /tmp/slurm*.log")

    def run(self, command):
        return self.controller.run(command, "/tmp")

    def states(self):
        """Each node's state, such as idle or drained, and its reason."""
        lines = self.run("sinfo --Node --noheader --format='%N|%T|%E'").splitlines()
        return {name: (state, reason) for name, state, reason in (line.split("|", 2) for line in lines)}

    def submit(self, node, command):
        return self.run(f"sbatch --parsable --nodelist={node} --output=/dev/null --wrap={shlex.quote(command)}").strip()


@pytest.fixture
def slurm():
    require("slurmctld", "slurmd", "munged", "sinfo", "sbatch", "scontrol")
    with Network(lacks=["dashboard"], ships_code=False) as network:
        yield Slurm(network)
