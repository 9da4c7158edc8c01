"""Runs the driver on a cluster's head from a machine outside the cluster, and brings the rows back."""

import contextlib
import logging
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.fleet.holding import hold_all
from orchestrator.fleet.interrupts import Interrupts
from orchestrator.fleet.request import Ending, Request
from orchestrator.launch.cluster_file import ClusterFile
from orchestrator.launch.head_job import HeadJobs
from orchestrator.launch.tunnel import Tunnel, open_tunnel
from orchestrator.plan.stored import as_stored
from orchestrator.report.progress import Progress
from orchestrator.store import holds
from orchestrator.store import manifest as manifests
from orchestrator.store.dataset import Dataset, Vanished
from orchestrator.store.merge import parts_of_run
from orchestrator.store.records import manifest_of
from orchestrator.store.runs import new_run

HEAD_RESULTS = ".fleetmark/results"  # in the home folder: a job's own folder is temporary
FETCH_PERIOD_S = 20.0


class _Mirror:
    """Keeps one run's files in a local dataset and in the head's alike. An object store needs none."""

    def __init__(self, tunnel: Tunnel, dataset: Dataset, run_id: str, staging: str) -> None:
        self._tunnel, self._dataset, self._staging = tunnel, dataset, Path(staging)
        names = ("*/", f"{run_id}-*.parquet", f"_{run_id}.*")
        self._only_the_run = ["--prune-empty-dirs", *(f"--include={name}" for name in names), "--exclude=*"]
        self._run_id, self._stored = run_id, set[str]()
        self._fetched_at = time.monotonic()

    def send(self) -> None:
        """The head may be a new one, which knows nothing of a run that is resumed. It gets the files as they were
        written, since it never merges any."""
        staged, log = Dataset(self._staging), manifests.record_path(self._run_id, ".log")
        for path, content in parts_of_run(self._dataset, self._run_id):
            staged.write(path, content)
            self._stored.add(path)
        manifests.save(staged, _manifest(self._dataset, self._run_id))
        with contextlib.suppress(Vanished):
            staged.write(log, self._dataset.read(log))
        self._tunnel.rsync(*self._only_the_run, "--ignore-existing", f"{self._staging}/", f":{HEAD_RESULTS}/")
        shutil.rmtree(self._staging / "_runs")  # so that the head's own come, whatever their size and time

    def fetch(self, if_older_than_s: float = 0) -> None:
        if time.monotonic() - self._fetched_at < if_older_than_s:
            return
        self._tunnel.rsync(*self._only_the_run, f":{HEAD_RESULTS}/", f"{self._staging}/")
        # The record goes last, so that it never calls the run finished before the rows are here.
        for file in sorted(filter(Path.is_file, self._staging.rglob("*")), key=lambda file: file.suffix == ".json"):
            path = file.relative_to(self._staging).as_posix()
            if path not in self._stored or file.suffix != ".parquet":
                self._dataset.write(path, file.read_bytes())
                self._stored.add(path)
        self._fetched_at = time.monotonic()


def drive_on_head(request: Request, cluster: ClusterFile, progress: Progress, interrupts: Interrupts) -> Ending:
    with open_tunnel(cluster, HEAD_RESULTS) as tunnel, tempfile.TemporaryDirectory() as staging:
        if tunnel.is_first_contact:
            progress.note(
                f"Saved the host key of {tunnel.login}, which was not known: any other is refused from now on"
            )
        logging.disable(logging.WARNING)  # Ray's client tells of each upload
        jobs = HeadJobs(tunnel)
        try:
            with interrupts.held():
                if not request.run_id:
                    return _follow(jobs, jobs.submit(request), None, progress, interrupts)
                dataset = Dataset(request.results)
                mirror = _Mirror(tunnel, dataset, request.run_id, staging) if dataset.is_local else None
                there = request
                if mirror:
                    results, under_repair = f"{tunnel.home}/{HEAD_RESULTS}", hold_all(dataset, request.run_id)
                    there = request.model_copy(update={"results": results, "under_repair": under_repair})
                ending = _run(there, dataset, jobs, mirror, progress, interrupts)
                dataset.delete(holds.path_of(request.run_id))  # the mirror's copy
                return ending
        except (OSError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UsageError(f"lost the head of {cluster.path} ({cause}); a run that has begun goes on there") from None


def _run(
    request: Request,
    dataset: Dataset,
    jobs: HeadJobs,
    mirror: _Mirror | None,
    progress: Progress,
    interrupts: Interrupts,
) -> Ending:
    assert request.run_id
    if job_id := jobs.running(request.run_id):
        progress.note(f"Run {request.run_id} is still going on there: attaching to it")
        return _follow(jobs, job_id, mirror, progress, interrupts)
    if manifest_of(dataset, request.run_id) is None:
        # Should this machine drop out before the first fetch, the record tells `--resume` what to look for.
        manifests.save(dataset, new_run(dataset, request.run_id, as_stored(request.plan)))
    elif mirror:
        was_finished = _manifest(dataset, request.run_id).finished
        mirror.send()
        mirror.fetch()
        if _manifest(dataset, request.run_id).finished and not was_finished:
            progress.note(f"Run {request.run_id} has ended there meanwhile: fetched its rows")
            return Ending()
    ending = _follow(jobs, jobs.submit(request), mirror, progress, interrupts)
    if not _manifest(dataset, request.run_id).devices:  # it never began
        dataset.delete(manifests.record_path(request.run_id, ".json"))
    return ending


def _follow(jobs: HeadJobs, job_id: str, mirror: _Mirror | None, progress: Progress, interrupts: Interrupts) -> Ending:
    endings = []

    def on_event(event: dict[str, Any]) -> None:
        if event["event"] == "ended":
            endings.append(Ending.model_validate(event["ending"]))
        else:
            progress.replay(event)
            if mirror:
                mirror.fetch(if_older_than_s=FETCH_PERIOD_S)

    last_word = jobs.follow(job_id, on_event, lambda: interrupts.requested)
    if mirror:
        mirror.fetch()
    if endings:
        return endings[0]
    return Ending(stopped=True) if interrupts.requested else Ending(error=f"the job on the head failed: {last_word}")


def _manifest(dataset: Dataset, run_id: str) -> manifests.Manifest:
    if manifest := manifest_of(dataset, run_id):
        return manifest
    raise UsageError(f"the record of run {run_id} has gone from {dataset.location}: restore it")
