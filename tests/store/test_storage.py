"""Runs whose dataset is on an S3 server, or on a disk that fills up."""

import pandas as pd
from pyarrow import fs

from tests import hosts
from tests.support import SCRIPTED, read_until, scripted


def test_a_dataset_on_s3_is_written_listed_and_read(cli, s3_endpoint):
    store = fs.S3FileSystem(endpoint_override=s3_endpoint, scheme="http", allow_bucket_creation=True)
    store.create_dir("audits")
    cli.lacks.append("torch")
    options = f"?endpoint_override={s3_endpoint}&scheme=http"
    assert "cannot write" in cli("run", "--results", f"s3://absent/fleet{options}", status=2).stderr

    audit = cli.json("run", *scripted("ok", "wrong"), "--results", f"s3://audits/fleet{options}", status=1)
    assert [run["run_id"] for run in cli.json("runs", "--results", f"s3://audits/fleet{options}")] == [audit["run_id"]]
    assert sorted(pd.read_parquet("audits/fleet", filesystem=store).status) == ["ok", "wrong"]
    assert list(cli.folder.iterdir()) == []


def test_a_full_disk_gives_a_clear_error_and_no_broken_file_and_the_run_is_resumed():
    hosts.require()
    with hosts.Network(lacks=["dashboard", "torch"]) as network:
        host = network.add("alone")
        cli = host.cli()
        host.run("mkdir results && mount -t tmpfs -o size=2m none results", cli.folder)
        process = cli.start("run", *scripted("ok", "wait"), "--set", f"scripted.gate={cli.folder}/gate")
        read_until(process, "0-ok")
        host.run("cat /dev/zero >results/_filler; touch gate", cli.folder)
        _, error = process.communicate(timeout=60)
        assert process.returncode == 2 and error.count("\n") == 1
        assert "No space left on device" in error and "--resume" in error
        assert host.run("find results -name '*.tmp'; rm results/_filler", cli.folder) == ""

        cli("run", "--resume", "--family", SCRIPTED)
        host.run("cp -r results copy", cli.folder)
        assert list(cli.rows("copy").case_name) == ["0-ok", "1-wait"]
