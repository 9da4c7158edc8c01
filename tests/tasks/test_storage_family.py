import errno
import os
import time
from types import SimpleNamespace

import psutil
import pytest

from orchestrator.errors import UsageError
from orchestrator.operate.repair.load_test import _is_of_link
from orchestrator.plan.build import build_plan
from tasks import storage
from tests.judge import fleets
from tests.support import local_device, measure_here, planned_family


def measured(path, *more):
    return measure_here(planned_family("storage", f"paths={path}", "size_mib=32", "shards=2", *more), local_device())


def open_in(folder):
    return [name for fd in os.scandir("/proc/self/fd") if fd.is_symlink() and str(folder) in (name := os.readlink(fd))]


def test_it_runs_only_where_paths_are_given_and_alone_only_on_the_first_host():
    planned = [
        [each.family.name for each in build_plan(overrides=given).families] for given in ([], ["storage.paths=/a"])
    ]
    assert set(planned[1]) - set(planned[0]) == {"storage"}
    with pytest.raises(UsageError, match="name the folders to measure"):
        planned_family("storage")
    family = planned_family("storage", "paths=/data/")
    names = [
        [c.name for c in family.cases(local_device(run_hosts=3, is_on_first_host=first))] for first in (True, False)
    ]
    assert names[1] == ["write-8x1024MiB-3hosts-/data", "read-8x1024MiB-3hosts-/data"]
    assert names[0] == ["write-8x1024MiB-alone-/data", "read-8x1024MiB-alone-/data", *names[1]]
    with pytest.raises(UsageError, match="must begin with a slash"):
        planned_family("storage", "paths=data")


def test_it_reads_from_the_disk_what_it_wrote_and_no_file_ever_has_a_name(tmp_path, monkeypatch):
    listed, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (listed.append(os.listdir(tmp_path)), fsync(file)))
    before = psutil.Process().io_counters().read_bytes
    rows = measured(tmp_path)
    assert [(row["status"], row["gb_per_s"] * row["seconds"] * 1e9) for row in rows.values()] == [
        ("ok", pytest.approx(2**25))
    ] * 2
    assert psutil.Process().io_counters().read_bytes - before >= 4 * 2**25  # two reads, and two to verify
    assert listed == [[]] * 4 and not open_in(tmp_path)


@pytest.mark.parametrize("harm", ["a flipped bit", "another block", "an error"])
def test_storage_that_loses_data_fails(tmp_path, monkeypatch, harm):
    def preadv(file, buffers, at, real=os.preadv):
        if harm == "an error":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        got = real(file, buffers, 0 if harm == "another block" else at)
        buffers[0][5000] ^= harm == "a flipped bit"
        return got

    monkeypatch.setattr(storage.os, "preadv", preadv)
    rows = measured(tmp_path)
    assert {row["status"] for row in rows.values()} == {"error" if harm == "an error" else "wrong"}
    assert not open_in(tmp_path)
    review = fleets.review(on_two_gpus(*rows.popitem()))
    audit, (incident,) = review.audit, review.memory.fleet().incidents()
    assert not _is_of_link(incident.first)  # so `repair` tests the host alone
    assert audit.hosts_to_drain() == ["gpu-0"]
    assert {(f.part, f.action) for host in audit.hosts for f in host.findings} == {(str(tmp_path), "inspect")}


def on_two_gpus(name, measured, run=99):
    own = {key: measured.get(key) for key in ("status", "message", "part", "cause", "action", "severity")}
    own |= {"family": "storage", "case_name": name, "subject": "host", "unit": "GB/s", "device_kind": "cuda"}
    return [fleets.row(n, measured.get("value"), run, device_index=n, **own) for n in range(2)]


@pytest.mark.parametrize("later", ["alone", "4hosts"])
def test_an_error_is_cleared_by_a_run_with_another_number_of_hosts(later):
    earlier = on_two_gpus("write-8x8MiB-5hosts-/data", {"status": "error", "message": "no"}, run=1)
    review = fleets.review(on_two_gpus(f"write-8x8MiB-{later}-/data", {"status": "ok", "value": 2.0}), earlier)
    assert [bool(each.ended) for each in review.memory.fleet().incidents()] == [True, True]


@pytest.mark.parametrize(
    ("family", "failed", "passed", "ends"),
    [
        ("collectives", "fleet-all-reduce-36hosts-2domains", "fleet-all-reduce-54hosts-3domains", True),
        ("nccl-tests", "all_reduce-8gpus-2hosts-float-1GiB", "all_reduce-8gpus-float-1GiB", False),
        ("own", "copy-alone", "copy", False),
    ],
)
def test_only_the_size_that_a_run_puts_into_a_name_may_differ(family, failed, passed, ends):
    earlier = on_two_gpus(failed, {"status": "error", "message": "no"}, run=1)
    later = on_two_gpus(passed, {"status": "ok", "value": 2.0})
    review = fleets.review(*([row | {"family": family} for row in rows] for rows in (later, earlier)))
    assert {bool(each.ended) for each in review.memory.fleet().incidents()} == {ends}


def test_a_second_write_has_other_data_than_the_first_whose_blocks_it_may_get(tmp_path):
    shard, pages = storage.Shard(str(tmp_path), blocks=1), []
    for _ in range(2):
        shard.write()
        shard.read(verifies=True)
        pages.append(shard._read[::512].copy())
        shard.delete()
    assert (pages[0] != pages[1]).all()


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EINVAL, errno.EFBIG, errno.EMFILE, errno.ELOOP])
def test_an_error_of_the_set_up_fails_no_host(tmp_path, monkeypatch, number):
    def fsync(_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    assert {row["status"] for row in measured(tmp_path, "size_mib=1", "shards=1").values()} == {"unavailable"}


def test_storage_that_is_slow_and_still_answers_is_untested_and_no_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: time.sleep(0.2))
    rows = measured(tmp_path, "timeout_s=0.1").values()
    assert [(row["status"], "within storage.timeout_s" in row["message"]) for row in rows] == [
        ("unavailable", True)
    ] * 2
    assert not open_in(tmp_path)


def test_a_path_that_is_absent_or_too_small_is_untested_and_not_written_to(tmp_path):
    absent, huge = measured(tmp_path / "absent"), measured(tmp_path, f"size_mib={2**22}")
    assert {row["status"] for row in (*absent.values(), *huge.values())} == {"unavailable"}
    assert all("No such file" in row["message"] for row in absent.values())
    assert all("lower storage.size_mib" in row["message"] for row in huge.values())


def test_the_disk_beneath_an_empty_mount_point_is_not_measured(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.hardware.mounts._THIS_MACHINE", tmp_path)
    for folder in ("etc", "proc", "lustre"):
        (tmp_path / folder).mkdir()
    (tmp_path / "etc/fstab").write_text(f"server:/ {tmp_path}/lustre lustre nofail\n")
    (tmp_path / "proc/mounts").write_text("/dev/sda / ext4 rw\n")
    rows = measured(tmp_path / "lustre").values()
    assert [(row["status"], "is not mounted" in row["message"]) for row in rows] == [("unavailable", True)] * 2


@pytest.mark.parametrize(
    ("version", "status"), [("2.2.2-0ubuntu9", "unavailable"), (None, "unavailable"), ("2.10.0-1", "ok")]
)
def test_a_zfs_that_ignores_direct_io_is_not_measured(tmp_path, monkeypatch, version, status):
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint="/", fstype="zfs")])
    monkeypatch.setattr(storage, "_ZFS_VERSION", tmp_path / "version")
    if version:
        (tmp_path / "version").write_text(version)
    assert [row["status"] for row in measured(tmp_path).values()] == [status] * 2
