"""The product as a wheel, in an environment of its own outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from tests.support import ANY_SPEED, PROJECT


def test_the_wheel_runs_the_main_job_beside_a_tasks_module_and_hugging_faces_kernels(cli, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=PROJECT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    sources = [path for folder in ("orchestrator", "tasks", "kernels") for path in (PROJECT / folder).rglob("*.*")]
    expected = {str(path.relative_to(PROJECT)).removeprefix("kernels/") for path in sources if path.suffix != ".pyc"}
    assert {name for name in packed if ".dist-info" not in name} == expected

    venv.create(tmp_path / "env", symlinks=True)
    cli.python = tmp_path / "env" / "bin" / "python"
    install = ["--python", cli.python, "install", "--quiet", "--no-index", "--no-deps", "--no-compile", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    # The dependencies are borrowed, so that the test needs no network. The checkout does not come with them.
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    cli.env |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
    where = "import orchestrator, kernels; print(orchestrator.__file__, kernels.get_kernel.__module__)"
    printed = subprocess.check_output([cli.python, "-c", where], cwd=tmp_path, env=cli.env, text=True)
    assert Path(printed.split()[0]).is_relative_to(site)

    (cli.folder / "tasks.py").write_text("raise SystemExit('the wrong tasks.py')")
    brief = ["--set=gemm.sustained_s=0", "--set=gemm.large_size=128", "--set=memory.buffer_mib=16"]
    brief += ["--set=integrity.load_s=0.1", "--set=integrity.memory_share=0"]
    audit = cli.json("run", "--preset", "quick", *brief, "--set", "health.root=/nonexistent", *ANY_SPEED)
    assert set(cli.rows().query("status == 'ok'").family) >= {"gemm", "memory", "integrity"}
    cli("report", "--output", "report.html")
    assert audit["run_id"] in (cli.folder / "report.html").read_text()
