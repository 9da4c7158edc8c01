"""The GPUs that Ray is shown in a Slurm job. clusters/slurm-audit.sh runs under a real Slurm, with a fake Ray."""

from orchestrator.hardware import amd
from tests.hosts import FIRST_QUEUE
from tests.slurm import slurm  # noqa: F401
from tests.support import PROJECT, eventually

pytestmark = FIRST_QUEUE
NOTE = 'echo "$ROCR_VISIBLE_DEVICES/$HIP_VISIBLE_DEVICES" >"${0%/*}/seen/'


def test_ray_gets_all_gpus_of_each_node_in_the_form_that_it_accepts_for_amd(slurm):  # noqa: F811
    for name, gpus in {"a": 2, "b": 3, "c": 2, "d": 0}.items():
        slurm.add(name, gpus)
    slurm.start(GresTypes="gpu", SelectType="select/cons_tres")
    (seen := slurm.network.folder / "seen").mkdir()
    programs = {"ray": f'[ "$1" = start ] || exit 0\n{NOTE}$(hostname)"', "python": f'{NOTE}driver"'}
    programs["ssh"] = 'echo joined >"${0%/*}/seen/ssh-$2"'
    for name, text in programs.items():
        (seen.parent / name).write_text(f"#!/bin/sh\n{text}\nexec sleep 60\n")
        (seen.parent / name).chmod(0o755)

    def shown():
        return {file.name: file.read_text().strip() for file in seen.iterdir()}

    two = dict.fromkeys(["a", "c", "driver"], "0,1/0,1") | {"ssh-e": "joined"}
    jobs = {
        "-w a,c": two,
        # Slurm 22.05 gives these steps no GPUs. Here it fences none off, so Ray is left to find them.
        "-w a,b,c,d": two | {"b": "/", "c": "/", "d": "/"},
    }
    for options, expected in jobs.items():
        job = f"--output=/tmp/job.log {options} {PROJECT}/clusters/slurm-audit.sh"
        # Of the hosts that were drained when it was submitted, d is in service again, and must not be loaded.
        drained = f"FLEETMARK_DRAINED_HOSTS=d,e FLEETMARK_SSH={seen.parent}/ssh"
        slurm.run(f"{drained} FLEETMARK_PYTHON={seen.parent}/python sbatch {job}")
        eventually(lambda: shown() == expected, 30)  # noqa: B023
        assert shown() == expected, slurm.run("cat /tmp/job.log")
        slurm.run(f"scancel --signal=KILL --full --me; rm {seen}/*")


def test_an_embedded_ray_gets_hips_numbers_for_a_jobs_amd_gpus(monkeypatch):
    monkeypatch.setattr(amd.os.path, "exists", lambda path: False)
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,5")
    assert amd.variables_for_ray() == {"HIP_VISIBLE_DEVICES": "0,1"}
