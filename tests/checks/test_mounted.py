"""The commands that store rows leave an empty mount point alone, as `check` does."""

import shutil
import socket

import pytest

from orchestrator import run_fleet
from orchestrator.errors import UsageError
from orchestrator.host_check.mounted import require_mounted
from orchestrator.operate.repair.turns import turn
from orchestrator.operate.watch.storing import store
from orchestrator.store.dataset import Dataset


def test_watch_repair_and_run_write_nothing_where_the_dataset_has_gone(tmp_path):
    dataset, host = Dataset(tmp_path), socket.gethostname()
    dataset.write("host=a/accelerator=b/rows.parquet", b"")
    require_mounted(dataset, host)
    shutil.rmtree(tmp_path / "host=a")
    with pytest.raises(UsageError, match="mount it"), turn(dataset, 0):
        pass
    with pytest.raises(UsageError, match="mount it"):
        next(store(str(tmp_path), host, None))
    with pytest.raises(UsageError, match="mount it"):
        run_fleet(preset="quick", address="local", results=tmp_path)
    assert not any(tmp_path.iterdir())
    require_mounted(dataset, "another")  # which shares the home folder, and has its own disk at that path


@pytest.mark.parametrize("options", ["defaults", "nofail"])
def test_a_host_with_no_note_goes_by_fstab(tmp_path, monkeypatch, options):
    monkeypatch.setattr("orchestrator.hardware.mounts._THIS_MACHINE", tmp_path)
    for folder in ("etc", "proc", "shared"):
        (tmp_path / folder).mkdir()
    line = f"server:/ {tmp_path}/shared nfs {options}\n"
    (tmp_path / "etc/fstab").write_text(line)
    (tmp_path / "proc/mounts").write_text("/dev/sda / ext4 rw\n")
    with pytest.raises(UsageError, match="is not mounted"):
        require_mounted(Dataset(tmp_path / "shared/results"), "diskless")
    require_mounted(Dataset(tmp_path / "shared-not"), "diskless")
    (tmp_path / "proc/mounts").write_text(f"/dev/sdb {tmp_path}/shared/disk ext4 rw\n")
    require_mounted(Dataset(tmp_path / "shared/disk/results"), "diskless")  # which lies on a mount of its own
    (tmp_path / "proc/mounts").write_text(line)
    require_mounted(Dataset(tmp_path / "shared/results"), "diskless")
