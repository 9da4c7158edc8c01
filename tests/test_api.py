"""The functions that `orchestrator` offers to programs."""

import re
import shutil
import subprocess
import sys

import pytest

import orchestrator
from tests.support import PROJECT, SCRIPTED, lacking

STORED = PROJECT / "tests" / "data" / "format-1"


def python(cli, program):
    env = lacking(cli.env, *cli.lacks)
    done = subprocess.run([sys.executable, "-c", program], cwd=cli.folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_manuals_example_runs_and_leaves_the_callers_process_as_it_was(cli):
    (example,) = re.findall(r"```python\n(.*?)```", (PROJECT / "docs" / "python.md").read_text(), re.DOTALL)
    before = "import signal, sys; signal.signal(signal.SIGTERM, print); signal.signal(signal.SIGINT, repr)\n"
    after = "assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == (print, repr)\n"
    after += "assert not {'torch', 'jax', 'ray'} & set(sys.modules)"
    assert re.search(r"^copy-64MiB [+-]\d", python(cli, before + example + after), re.MULTILINE)
    assert cli.rows().run_id.nunique() == 2


def test_a_run_works_off_the_main_thread_and_returns_a_failure(cli):
    cli.lacks.append("torch")
    program = f"""
import concurrent.futures, orchestrator
with concurrent.futures.ThreadPoolExecutor() as pool:
    audit = pool.submit(orchestrator.run_fleet, families={SCRIPTED!r}, overrides=["scripted.steps=wrong"]).result()
print(audit.run_id, audit.exit_status())
"""
    assert python(cli, program).split() == [cli.rows().run_id[0], "1"]


def test_importing_the_package_loads_nothing_heavy(cli):
    heavy = "{'pandas', 'pyarrow', 'pydantic', 'numpy', 'ray', 'torch'}"
    assert python(cli, f"import sys, orchestrator.cli.app; print(*{heavy} & set(sys.modules))").split() == []


def test_rows_are_read_of_all_runs_or_one_and_damage_is_named(tmp_path):
    results = shutil.copytree(STORED, tmp_path / "results")
    assert len(orchestrator.read_results(results)) == 114
    assert set(orchestrator.read_results(results, "latest").run_id) == {"20261225-144548-edad71"}
    (results / "host=vm" / "accelerator=H100-SXM" / "broken.parquet").write_text("no table")
    with pytest.warns(UserWarning, match="broken.parquet"):
        assert len(orchestrator.read_results(results)) == 114


def test_thresholds_reach_the_audit(tmp_path):
    results, run_id = shutil.copytree(STORED, tmp_path / "results"), "20261225-144200-917658"
    assert orchestrator.audit_run(results, run_id).counts()["pass"] == 1
    assert orchestrator.audit_run(results, run_id, {"model_warn_below": 0.0001}).counts()["warn"] == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda empty: orchestrator.read_results(empty), "there is no run"),
        (lambda empty: orchestrator.audit_run(empty, thresholds={"fail_belov": 0.2}), "did you mean 'fail_below'"),
        (lambda empty: orchestrator.run_fleet(results=empty, resume="latest", duration=60), "stored plan"),
    ],
)
def test_bad_input_is_a_usage_error(tmp_path, call, message):
    with pytest.raises(orchestrator.UsageError, match=message):
        call(tmp_path)
