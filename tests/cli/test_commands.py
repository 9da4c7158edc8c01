"""Commands and refusals that start no Ray."""

import csv

import pytest

from orchestrator.cli.app import main
from orchestrator.cli.options import Format
from orchestrator.cli.output import print_records
from tests.support import PROJECT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--family", "gem"], "did you mean 'gemm'"),
        (["run", "--set", "gemm.sizes=0"], "gemm.sizes"),
        (["run", "--config", "absent.yaml"], "absent.yaml: No such file"),
        (["run", "--results", "/proc/results"], "cannot write to the dataset at /proc/results"),
        (["run", "--resume"], "no run to resume"),
        (["run", "--resume", "--preset", "quick"], "stored plan"),
        (["runs"], "no run in results"),
        (["run", "--results", ""], "--results is empty"),
        (["repair", "--scheduler", "slurm", "--results", ""], "--results is empty"),
        (["diagnose", "--host", "gpu[5-"], "is not closed"),
    ],
)
def test_a_refusal_is_one_line_and_exit_2(tmp_path, monkeypatch, capfd, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert main(arguments) == 2
    out, err = capfd.readouterr()
    assert out == "" and message in err and err.count("\n") == 1
    assert not (tmp_path / "results").exists()


def test_a_dry_run_prints_a_config_that_gives_the_same_plan(cli):
    printed = cli("run", "--preset", "quick", "--set", "gemm.shapes=8x16x32", "--tag", "rack=007", "--dry-run").stdout
    (cli.folder / "again.yaml").write_text(printed)
    assert cli("run", "--config", "again.yaml", "--dry-run").stdout == printed
    assert "bf16-8x16x32-burst" in printed and not cli.results.exists()


def test_peaks_answers_in_the_contracts_form(cli):
    known, unknown = cli.json("peaks", "NVIDIA H100 80GB HBM3"), cli.json("peaks", "NVIDIA L20")
    assert (known["accelerator"], known["tflops"]["bf16"], known["memory_gb_per_s"]) == ("H100-SXM", 989.4, 3350)
    assert (unknown["accelerator"], unknown["tflops"]) == ("L20", {})
    table = {row["accelerator"]: row for row in csv.DictReader(cli("peaks", "--format", "csv").stdout.splitlines())}
    assert table["TPU-v5e"]["bf16"] == "197.0" and known["references"]["bf16"]["basis"] == "measured"
    shown = [table[model]["matmul_reference"] for model in ("H100-SXM", "A40", "TPU-v5e")]
    assert shown == ["80% measured", "74% published", "70% derived"]


def test_users_text_stays_text(capsys):
    records = [{"host": "=cmd()", "message": "[bold]x[/] \x1b[2J", "value": -1.5}]
    print_records(records, list(records[0]), Format.csv)
    assert capsys.readouterr().out.splitlines()[1].startswith("'=cmd(),")
    print_records(records, list(records[0]), Format.table)
    printed = capsys.readouterr().out
    assert "[bold]x[/]" in printed and "\x1b" not in printed


def test_a_terminal_that_is_not_utf_8_still_gets_the_verdict(cli):
    cli.env["PYTHONIOENCODING"] = "ascii"
    assert "PASS" in cli("audit", "--results", PROJECT / "tests" / "data" / "format-1").stdout
