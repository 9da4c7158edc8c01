"""Real test hosts on one machine: each has its own network, processes, name, home and /tmp, and no way out."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from orchestrator.launch.attach import SHIPPED_VARIABLE
from orchestrator.launch.embedded import SHOW_ACCELERATORS
from tests.support import PROJECT, Cli, eventually, lacking

BIN = Path(sys.executable).parent
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# At most two clusters at a time, one from each queue. They wait much of the time, which other tests can use.
FIRST_QUEUE, SECOND_QUEUE = pytest.mark.xdist_group("hosts-1"), pytest.mark.xdist_group("hosts-2")
# Threads that spin, and Ray's metrics, would take the cores of the other hosts.
FRUGAL = {
    "OMP_WAIT_POLICY": "passive",
    "OPENBLAS_NUM_THREADS": "1",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_gpu_metrics_collection": "0",
    "RAY_enable_open_telemetry": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "RAY_event_stats": "0",
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "60",
    "RAY_raylet_check_gc_period_milliseconds": "10000",
    # Ray looks for new logs ten times a second, unless it takes them to be many.
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "3600",
    # A worker that starts ahead lacks the job's runtime environment, and so is never used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # By default a node keeps as many idle workers as it has CPUs, so ours would start anew between two tasks.
    "RAY_num_workers_soft_limit": "8",
}


def require(*programs):
    if os.geteuid() != 0:
        pytest.skip("test hosts need root")
    if lacking := [
        name for name in ("unshare", "nsenter", "ip", *programs) if not shutil.which(name, path=SYSTEM_PATH)
    ]:
        pytest.skip(f"test hosts need {', '.join(lacking)}")
    if subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"], capture_output=True).returncode:
        pytest.skip("test hosts need the right to make namespaces")


class Namespace:
    """Its first process reaps orphans and ends with the test process; killing it powers the host off."""

    def __init__(self, set_up, env):
        self.env = env
        flags = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc", "--uts", "--ipc"]
        script = f"set -e; ip link set lo up; {set_up}; echo ready; exec 3<&0; cat <&3 >/dev/null & wait $!"
        self._unshare = subprocess.Popen(
            ["unshare", *flags, "bash", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
        )
        assert self._unshare.stdout.readline() == b"ready\n"
        self.pid = psutil.Process(self._unshare.pid).children()[0].pid

    def enter(self, folder="/"):
        return [
            "nsenter",
            f"--target={self.pid}",
            "--net",
            "--pid",
            "--mount",
            "--uts",
            "--ipc",
            "env",
            "-C",
            str(folder),
        ]

    def start(self, command, folder="/", **options):
        return subprocess.Popen([*self.enter(folder), "bash", "-c", command], env=self.env, text=True, **options)

    def run(self, command, folder="/"):
        with tempfile.TemporaryFile("w+") as output:  # a daemon would hold a pipe open
            status = self.start(command, folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output).wait()
            output.seek(0)
            assert status == 0, f"{command}\n{output.read()}"
            output.seek(0)
            return output.read()

    def processes(self, part_of_command):
        own = os.readlink(f"/proc/{self.pid}/ns/pid")
        matching = (p for p in psutil.process_iter(["cmdline"]) if part_of_command in " ".join(p.info["cmdline"] or ()))
        return [p for p in matching if os.path.exists(link := f"/proc/{p.pid}/ns/pid") and os.readlink(link) == own]

    def power_off(self):
        self._unshare.kill()
        self._unshare.communicate()


class Host(Namespace):
    def __init__(self, network, name, number, pci_bus, env):
        self.name, self.address, self.port = name, f"10.77.0.{number}", f"port{number}"
        self._network = network
        root = network.folder / f"{name}-{number}"
        self.home = root / "home"
        for folder in ("home/.ssh", "tmp", "run/sshd", "shm"):
            (root / folder).mkdir(parents=True, mode=0o755)
        (root / "hosts").write_text(f"127.0.0.1 localhost\n{self.address} {name}\n")
        (root / "passwd").write_text(Path("/etc/passwd").read_text().replace(":/root:", f":{self.home}:"))
        (root / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        env = {"PATH": f"{BIN}:{SYSTEM_PATH}", "HOME": str(self.home), "LANG": "C.UTF-8", "HF_HUB_OFFLINE": "1", **env}
        env.setdefault("STATE_DIRECTORY", str(self.home / "state"))
        env = lacking(env | FRUGAL | network.env, *network.lacks)
        (self.home / ".bashrc").write_text("".join(f"export {key}={shlex.quote(v)}\n" for key, v in env.items()))
        # Otherwise a Ray head would try the clouds' metadata services.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")

        still_needed = {path for path in (str(PROJECT), sys.prefix, sys.base_prefix) if path.startswith("/tmp/")}
        binds = {f"{root}/{file}": f"/etc/{file}" for file in ("hosts", "passwd", "resolv.conf")}
        binds |= {path: f"{root}{path}" for path in sorted(still_needed)}
        binds |= {f"{root}/tmp": "/tmp", f"{root}/run": "/run", f"{root}/shm": "/dev/shm"}
        binds |= {str(pci_bus): "/sys/bus/pci/devices"} if pci_bus else {}
        for path in still_needed:
            Path(f"{root}{path}").mkdir(parents=True, exist_ok=True)
        mounts = [shlex.join(["mount", "--rbind", source, target]) for source, target in binds.items()]
        super().__init__("; ".join([f"hostname {name}", *mounts]), env)

        pair = f"{self.port} netns {network.switch.pid} type veth peer name eth0 netns {self.pid}"
        subprocess.run(["ip", "link", "add", *pair.split()], check=True, env=env)
        network.switch.run(f"ip link set {self.port} master switch up")
        self.run(f"ip address add {self.address}/24 dev eth0 && ip link set eth0 up")

    def start_sshd(self):
        key = self._network.ssh_key()
        shutil.copy(f"{key}.pub", self.home / ".ssh" / "authorized_keys")
        options = f"-o StrictModes=no -o UsePAM=yes -o PermitRootLogin=prohibit-password -h {key} -f /dev/null"
        self.run(f"/usr/sbin/sshd {options}")

    def start_ray(self, head=None, options=""):
        """As the head, or as a worker of that one."""
        as_head = "--head --include-dashboard=false --no-monitor"
        role = f"--address={head.address}:6379" if head else as_head
        quiet = "RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none"
        (self.home / ".ray").mkdir(exist_ok=True)
        (self.home / ".ray" / "auth_token").write_text(self._network.folder.name)
        lean = "--object-store-memory=80000000 --include-log-monitor=false"
        self.run(f"{quiet} ray start {role} --node-ip-address={self.address} {lean} {options}")

    def cli(self):
        """The command line on this host, in a new folder."""
        cli = Cli(Path(tempfile.mkdtemp(dir=self.home)))
        cli.env, cli.prefix = dict(self.env), self.enter(cli.folder)
        return cli

    def slow_link(self, rate, interface="eth0"):
        self.run(f"tc qdisc replace dev {interface} root tbf rate {rate} burst 64kb latency 400ms")

    def unplug(self):
        self._network.switch.run(f"ip link set {self.port} down")

    def benchmark_processes_end(self):
        return eventually(lambda: not self.processes("benchmark_process") and not self.processes("sleep 600"))


class Network:
    def __init__(self, lacks=(), ships_code=True):
        """Hosts to which a run ships no code use the checkout, and start each of Ray's workers in half the time."""
        self.lacks = list(lacks)  # what the hosts that are added lack: see `lacking`
        self.env = {} if ships_code else {SHIPPED_VARIABLE: "1", **SHOW_ACCELERATORS}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="fleetmark-hosts-", dir="/var/tmp"))
        self.switch = Namespace("ip link add switch type bridge; ip link set switch up", {"PATH": SYSTEM_PATH})
        self.hosts = []
        return self

    def add(self, name, pci_bus=None, **env):
        self.hosts.append(Host(self, name, len(self.hosts) + 2, pci_bus, env))
        return self.hosts[-1]

    def start_ray(self, options):
        """On these hosts, each with its own options. The first is the head."""
        head, *workers = options
        head.start_ray(options=options[head])
        for worker in workers:  # one by one: on a busy machine, nodes that start together miss Ray's time limit
            worker.start_ray(head, options[worker])

    def add_rail(self, rail):
        """Joins the hosts once more, by a switch and a subnet of its own. Rail 1 is eth1."""
        self.switch.run(f"ip link add rail{rail} type bridge && ip link set rail{rail} up")
        for host in self.hosts:
            pair = f"{host.port}-{rail} netns {self.switch.pid} type veth peer name eth{rail} netns {host.pid}"
            subprocess.run(["ip", "link", "add", *pair.split()], check=True, env=host.env)
            self.switch.run(f"ip link set {host.port}-{rail} master rail{rail} up")
            address = host.address.replace(".0.", f".{rail}.")
            host.run(f"ip address add {address}/24 dev eth{rail} && ip link set eth{rail} up")

    def split_rail(self, rail, far_hosts, rate):
        """Moves these hosts to a second bridge, which an uplink of that rate joins to the rail's first."""
        steps = [f"ip link add far{rail} type bridge", f"ip link add up{rail} type veth peer name down{rail}"]
        steps += [f"ip link set {host.port}-{rail} master far{rail}" for host in far_hosts]
        for end, bridge in ((f"up{rail}", f"rail{rail}"), (f"down{rail}", f"far{rail}")):
            steps += [f"ip link set {bridge} up", f"ip link set {end} master {bridge} up"]
            steps.append(f"tc qdisc replace dev {end} root tbf rate {rate} burst 64kb latency 400ms")
        self.switch.run(" && ".join(steps))

    def ssh_key(self):
        key = self.folder / "key"
        if not key.exists():
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        return key

    def __exit__(self, *exception):
        for namespace in (*self.hosts, self.switch):
            if namespace._unshare.returncode is None:
                namespace.power_off()
        shutil.rmtree(self.folder, ignore_errors=True)
