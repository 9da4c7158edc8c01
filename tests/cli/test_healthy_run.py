"""Two healthy runs at once on one machine, each with a real embedded Ray. Every test looks at these two."""

import json
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.families import TINY_GEMM
from tests.support import PROJECT, Cli, watch_imports

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
STRACE = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-s0", "-o", "trace"]

pytestmark = pytest.mark.xdist_group("healthy-run")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    (folder / "tasks.py").write_text("raise SystemExit('the wrong tasks.py')")
    first, second = Cli(folder), Cli(folder)
    for cli in (first, second):
        # Whatever keeps Ray from contacting the outside must come from the product.
        cli.env = {name: value for name, value in cli.env.items() if "USAGE_STATS" not in name}
        cli.env |= {"HOME": str(folder), "CUDA_VISIBLE_DEVICES": "", "RAY_RUNTIME_ENV_HOOK": "no.such.hook"}
    if shutil.which("strace"):
        first.prefix = STRACE
    looking = PROJECT / "tests" / "families" / "looking.py"
    imports = watch_imports(second)
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(second, "run", "--family", looking)
        done = first("run", *TINY_GEMM, "--tag", "rack=007")
    beside.result()
    first.prefix, variables = [], imports.read_text().split()
    return SimpleNamespace(first=first, second=second, done=done, variables=variables, rows=first.rows())


def seen_by_the_first_case(runs):
    return json.loads(runs.rows.query("family == 'looking'").details.item())


def test_a_cpu_machine_is_audited_from_a_folder_with_its_own_tasks_module(runs):
    assert "embedded Ray" in runs.done.stdout.splitlines()[0] and "PASS" in runs.done.stdout
    assert runs.done.stderr == "" and runs.first.living_processes() == runs.second.living_processes() == []

    rows = runs.rows.query("family == 'gemm'")
    measured = rows[rows.status == "ok"]
    assert set(rows.host) == {socket.gethostname()} and set(rows.status) == {"ok", "skipped"}
    assert {"fp32", "fp64"} <= set(measured.dtype) and set(measured.timing) == {"burst", "sustained"}
    assert list(measured.value) == pytest.approx(
        list(2 * measured.m * measured.n * measured.k / measured.seconds / 1e12)
    )
    assert rows[rows.status != "ok"].value.isna().all() and "torch" in json.loads(measured.software.iloc[0])
    others = [path for path in runs.first.results.rglob("*") if path.is_file() and path.suffix != ".parquet"]
    assert not list((runs.first.results / "_holds").iterdir())  # they held this host, and have let go
    assert others and all(path.name.startswith("_") for path in others)


def test_two_runs_share_a_dataset_at_once(runs):
    (gemm,), (looking,) = (set(runs.rows.run_id[runs.rows.family == family]) for family in ("gemm", "looking"))
    listed = {run["run_id"]: (run["tags"], run["finished"]) for run in runs.first.json("runs")}
    assert listed == {gemm: ({"rack": "007"}, True), looking: ({}, True)}
    assert not runs.rows.duplicated(["run_id", "case_name", "attempt"]).any()


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_embedded_ray_contacts_nothing_outside(runs):
    trace = (runs.first.folder / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert addresses and addresses <= LOOPBACK


def test_the_embedded_ray_listens_only_on_loopback(runs):
    addresses = set(seen_by_the_first_case(runs)["listening"].split())
    assert addresses and addresses <= LOOPBACK


def test_no_worker_of_ray_is_still_starting_when_the_first_case_begins(runs):
    workers = seen_by_the_first_case(runs)["workers"].split()
    assert {"ray::looking", "ray::Mailbox"} <= {title.removesuffix(".collect") for title in workers}
    assert all(title.startswith("ray::") for title in workers)


def test_no_import_sets_a_variable_while_the_embedded_ray_starts_or_runs(runs):
    assert runs.variables == []


def test_the_log_does_not_complain_of_the_dashboard_that_nobody_waited_for(runs):
    logs = [log.read_text() for log in runs.first.results.glob("_runs/*.log")]
    assert len(logs) == 2 and not any("dashboard" in log for log in logs)
