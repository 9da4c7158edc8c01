"""What goes wrong around a prolog must neither turn it off, nor drain a sound host, nor leak a secret."""

import json
import os
import shutil
from pathlib import Path

import pytest

from orchestrator.errors import UsageError
from orchestrator.store.dataset import Dataset
from tests import hosts
from tests.support import PROJECT

XID = "4,1,5,-;NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."
OWN_FILES = {"checks: [own.py]": "raise SystemExit(0)", "families: [own.py]": "cases = prepare = lambda *given: 1 / 0"}


@pytest.mark.parametrize(
    "text", ["expect: [{hosts: '*', device: 8}]", "expect: [", "checks: [~nobody7/absent.py]", None, *OWN_FILES]
)
def test_a_broken_config_is_reported_and_the_built_in_checks_still_count(cli, tree, text):
    (cli.folder / "own.py").write_text(OWN_FILES.get(text, ""))
    if text:
        (cli.folder / "site.yaml").write_text(text)
    arguments = ("check", "--root", tree.root, "--config", "site.yaml", "--exit-codes")
    tree.write("dev/kmsg", "")
    assert "Only the built-in checks were done" in cli(*arguments, "nagios", status=3).stderr
    tree.write("dev/kmsg", XID)
    done = cli(*arguments, "slurm", status=1)
    assert done.stdout.startswith("FAIL") and "Error: " in done.stderr


@pytest.mark.parametrize(
    ("text", "has_dataset"), [("expect: [{hosts: '*', ports: 3, devise: 8}]", False), ("expect: [", True)]
)
def test_a_broken_config_still_excuses_what_it_declared(cli, tree, text, has_dataset):
    tree.rails(4)
    tree.port("mlx5_0", state="1: DOWN")
    cli.results.mkdir()
    for content in ("expect: [{hosts: '*', ports: 3}]", text):
        (cli.folder / "site.yaml").write_text(content)
        results = ["--results", "results"] if has_dataset else []
        done = cli("check", "--root", tree.root, "--config", "site.yaml", "--exit-codes", "slurm", *results)
        assert not done.stdout.startswith("FAIL")


def test_an_unmounted_dataset_is_reported_and_not_made(cli, tree):
    tree.write("dev/kmsg", XID)
    done = cli("check", "--root", tree.root, "--results", "shared/fleetmark", "--exit-codes", "slurm", status=1)
    assert "shared/fleetmark is not there" in done.stderr
    cli("check", "--root", tree.root, "--results", "shared/fleetmark", "--format", "prometheus", status=1)
    assert not (cli.folder / "shared").exists()


@pytest.mark.parametrize("results", ["shared", "shared/fleetmark"])
def test_an_empty_mount_point_does_not_pass_for_the_dataset_that_the_host_has_used(cli, tree, results):
    def check(status):
        return cli("check", "--root", tree.root, "--results", results, status=status)

    (mount := cli.folder / "shared").mkdir()
    tree.write("dev/kmsg", XID)
    check(status=1)
    tree.write("dev/kmsg", "")
    mount.rename(cli.folder / "server")
    mount.mkdir()
    error = check(status=2).stderr
    assert "mount it" in error and not any(mount.iterdir())
    (cli.folder / "server").rename(mount)
    assert "Xid 79" in check(status=1).stdout

    shutil.rmtree(mount)
    mount.mkdir()
    os.unlink(error.split()[-1])  # as the error says, to start anew
    check(status=0)


def test_a_dataset_whose_folder_was_deleted_starts_anew(cli, tree):
    tree.write("dev/kmsg", "")
    for _ in range(2):
        cli("check", "--root", tree.root, "--results", "results")
        shutil.rmtree(cli.results)


def test_a_dataset_that_hangs_still_leaves_a_verdict(cli, tree):
    tree.write("dev/kmsg", XID)
    (cli.results / "_counters").mkdir(parents=True)
    os.mkfifo(cli.results / "_counters/_node-1.json")  # opening it waits for a writer
    cli.is_fresh = True
    done = cli("check", "--root", tree.root, "--results", "results", status=1)
    assert "no answer within" in done.stderr


@pytest.mark.parametrize(
    "uri",
    ["s4://KEY:se/cr%2Bet@bucket/x", "s4://KEY:a@se/cr@bucket", "s4://bucket/x?region=a&X-Amz-Signature=se/cr%2Bet"],
)
def test_a_key_in_the_datasets_uri_is_in_no_message(uri):
    with pytest.raises(UsageError, match="cannot open the dataset at s4://") as raised:
        Dataset(uri)
    assert "se/cr" not in str(raised.value) and "KEY" not in str(raised.value)


@pytest.mark.skipif(os.geteuid() != 0 or not os.path.exists("/dev/fuse"), reason="it takes root to mount FUSE")
def test_a_config_on_a_mount_that_hangs_still_leaves_a_verdict(cli, tree):
    hosts.require()
    tree.write("dev/kmsg", XID)
    (cli.folder / "hung").mkdir()
    # A file system that no program serves, in a mount namespace of its own.
    mount = 'exec 7<>/dev/fuse && mount -i -t fuse -o fd=7,rootmode=40000,user_id=0,group_id=0 hung hung && exec "$@"'
    cli.prefix = ["unshare", "--mount", "sh", "-c", mount, "sh", "timeout", "-s", "KILL", "30"]
    assert "no answer within" in cli("check", "--root", tree.root, "--config", "hung/site.yaml", status=1).stderr


def test_a_uri_that_has_lost_a_slash_does_not_become_a_folder():
    with pytest.raises(UsageError, match=r"^s3:/…:…@bucket is no URI"):
        Dataset(Path("s3://KEY:secret@bucket"))


@pytest.mark.parametrize(
    ("entry", "status"),
    [
        ("{name: a, command: 'login hunter2'}", 0),
        ("{command: 'login hunter2'}", 2),
        ("login hunter2", 2),
        ("{name: a, command: [login, hunter2]}", 2),
        ("{name: a, command: login user,hunter2}", 2),
        ("{name: a, command: 'sha256:00'}", 2),
    ],
)
def test_neither_a_dry_run_nor_a_mistake_prints_a_command(cli, entry, status):
    (cli.folder / "site.yaml").write_text(f"checks: [{entry}]")
    done = cli("run", "--dry-run", "--family", "health", "--config", "site.yaml", status=status)
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_what_root_makes_belongs_to_the_datasets_owner_whatever_the_umask(tmp_path):
    os.chown(tmp_path, 4001, 4000)
    tmp_path.chmod(0o770)
    umask, dataset = os.umask(0o077), Dataset(tmp_path)
    try:
        dataset.write("host=a/accelerator=b/rows.parquet", b"")
        dataset.open_to_append("_runs/_a.log").close()
    finally:
        os.umask(umask)
    made = {
        (path.is_dir(), (own := path.stat()).st_uid, own.st_gid, own.st_mode & 0o777) for path in tmp_path.rglob("*")
    }
    assert made == {(True, 4001, 4000, 0o770), (False, 4001, 4000, 0o660)}


def test_a_file_systems_own_folders_are_not_entered(tmp_path):
    for folder in ("lost+found", ".snapshot", "host=a"):
        Dataset(tmp_path).write(f"{folder}/rows.parquet", b"")
    assert [file.path for file in Dataset(tmp_path).files()] == ["host=a/rows.parquet"]


def test_a_checks_command_is_neither_shown_nor_stored(cli, tree):
    (cli.folder / "site.yaml").write_text("checks: [{name: licence, command: 'test hunter2 = valid'}]")
    done = cli("check", "--root", tree.root, "--config", "site.yaml", "--results", "results", status=1)
    cli("report", "--output", "results/page.html")
    assert "the check licence failed" in done.stdout
    assert not [file for file in cli.results.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def test_resume_runs_stored_code_only_if_it_is_given_again(cli):
    run_id, mark = "20261226-111124-53a94f", cli.folder / "mark"
    file = shutil.copytree(PROJECT / "tests/data/format-2", cli.results) / f"_runs/_{run_id}.json"
    record, source = json.loads(file.read_text()), f"open({str(mark)!r}, 'w')\ndef check_host(settings): pass\n"
    source += "from tasks.settings import *\nclass Settings(BaseSettings):\n    size: int\n"  # that --set had given
    record["plan"]["families"].append(
        {"family": {"name": "mine", "module_name": "x", "source": source}, "settings": {"size": 1}}
    )
    record["plan"]["checks"] = [{"name": "own", "command": "true"}]
    file.write_text(json.dumps(record))

    def resume(*options, status):
        return cli("run", "--resume", run_id, "--dry-run", *options, status=status)

    assert "needs the file mine.py" in resume(status=2).stderr
    assert not mark.exists()
    (cli.folder / "mine.py").write_text(source)
    (cli.folder / "site.yaml").write_text("checks: [mine.py, {name: own, command: 'false'}]")
    assert "the command of the check 'own'" in resume("--config", "site.yaml", status=2).stderr
    (cli.folder / "site.yaml").write_text("checks: [mine.py, {name: own, command: 'true'}]")
    assert "mine" in resume("--config", "site.yaml", status=0).stdout
    for size, status in ((1, 0), (2, 2)):
        (cli.folder / "site.yaml").write_text(
            f"checks: [mine.py, {{name: own, command: 'true'}}]\nmine: {{size: {size}}}"
        )
        resume("--config", "site.yaml", status=status)


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("expect: [{hosts: '*', ports: 3}]\n\ttags: {}", "WARN"),
        ("expects: [{hosts: '*', ports: 3}]", "WARN"),
        ("expect: [{hosts: '*', prots: 3}]", "WARN"),
        ("expect: [{hosts: '*', devise: 8}]", "FAIL"),
    ],
)
def test_what_a_broken_config_may_have_declared_only_warns(cli, tree, text, verdict):
    tree.rails(4)
    tree.port("mlx5_0", state="1: DOWN")
    (cli.folder / "site.yaml").write_text(text)
    done = cli("check", "--root", tree.root, "--config", "site.yaml", "--exit-codes", "slurm", status=None)
    assert done.stdout.startswith(f"{verdict} mlx5_0")


def test_a_misplaced_command_is_not_quoted(cli):
    (cli.folder / "site.yaml").write_text("limits:\n  - {command: curl -u me:SECRET, name: mine}")
    assert "SECRET" not in cli("run", "--dry-run", "--config", "site.yaml", status=2).stderr
