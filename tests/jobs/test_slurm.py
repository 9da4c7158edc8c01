"""`diagnose --job` under a real Slurm, on a real gloo job of three hosts."""

import json
import sys

from tests.hosts import SECOND_QUEUE, require
from tests.jobs.made_up import reading
from tests.slurm import slurm  # noqa: F401
from tests.support import eventually

pytestmark = SECOND_QUEUE
# Rank 1 stops until the file `go` is there, and then exits. The others fail on that.
TRAIN = """
import os, pathlib, time, torch, torch.distributed as dist
rank = int(os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", "tcp://a:29500", rank=rank, world_size=3)
def load_batch():
    pathlib.Path("stopped").touch()
    while not os.path.exists("go"):
        time.sleep(1)
    os._exit(1)
try:
    for step in range(9):
        if (rank, step) == (1, 5):
            load_batch()
        dist.all_reduce(torch.ones(8))
finally:
    pathlib.Path(f"trace_{rank}.json").write_bytes(torch._C._distributed_c10d._dump_fr_trace_json())
"""
SMALL = """
preset: quick
collectives: {buffer_mib: 1, steps: 5, parts: rails}
gemm: {dtypes: [fp32], large_size: 256, sustained_s: 0}
memory: {operations: [copy], buffer_mib: 16}
integrity: {dtypes: [fp32], load_s: 0.1, memory_share: 0}
"""


def test_a_job_is_diagnosed_while_it_hangs_and_once_it_is_dead_and_a_shaped_link_is_confirmed(slurm):  # noqa: F811
    require("tc")
    hosts, folder = [slurm.add(name) for name in "abc"], slurm.network.folder
    addresses = "".join(f"{host.address} {host.name}\n" for host in hosts)
    for host in hosts:
        host.run(f"printf '{addresses}' >>/etc/hosts; mkdir ~/.ray; echo token >~/.ray/auth_token")
        host.slow_link("10mbit" if host.name == "b" else "40mbit")
    slurm.start()
    (folder / "train.py").write_text(TRAIN)
    (folder / "small.yaml").write_text(SMALL)
    job = slurm.run(
        f"sbatch --parsable --nodes=3 --chdir={folder} --wrap='srun --label {sys.executable} train.py'"
    ).strip()
    assert eventually((folder / "stopped").exists, 120)

    def diagnosed(options=""):
        print(output := slurm.run(f"fleetmark diagnose --job {job} --format json {options}; test $? = 1"))
        return json.loads(output[output.index("{\n") :])

    running = diagnosed()
    assert reading(running) == ("hung", "job", [1]) and running["waiting"] == [0, 2]
    assert running["suspects"][0]["host"] == "b" and "in load_batch" in running["suspects"][0]["code"]

    (folder / "go").touch()
    assert eventually(lambda: "JobState=FAILED" in slurm.run(f"scontrol show job {job}"), 60)
    dead = diagnosed()
    assert reading(dead) == ("crashed", "unknown", [1]) and dead["suspects"][0]["host"] == "b"

    dataset = f"--results {folder}/results"
    confirmed = diagnosed(f"--confirm --config {folder}/small.yaml {dataset}")
    assert reading(confirmed) == ("crashed", "hardware", [1]) and "on b eth0" in confirmed["suspects"][0]["message"]
    assert slurm.run(f"fleetmark status --drain {dataset}; true").startswith("b")
