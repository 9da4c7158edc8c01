"""Weighs all the evidence. An error that came first explains a wait, and a wait explains a timeout."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from orchestrator.jobs import causes
from orchestrator.jobs.diagnosis import Diagnosis, Process, State, Suspect, capitalized, ranks_named
from orchestrator.jobs.evidence import Evidence
from orchestrator.jobs.rules import activity, errors, lateness, mismatches, ras_counts
from orchestrator.jobs.rules.groups import groups_of
from orchestrator.jobs.rules.hangs import Hang
from orchestrator.words import count


def diagnose(evidence: Evidence) -> Diagnosis:
    return _Weighing(evidence).diagnosis()


def _ranks_of(found: Diagnosis) -> set[int | None]:
    return {each.process.rank for each in found.suspects}


class _Weighing:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._log, self._reports = evidence, evidence.log, evidence.reports
        self._places = evidence.places()
        self._groups = groups_of(evidence.dumps, evidence.ranks())
        self._has_moved = ras_counts.has_moved(self._reports)
        if self._has_moved is None:
            self._has_moved = activity.has_moved(evidence.profiles)

    def diagnosis(self) -> Diagnosis:
        found = self._crash() or self._mismatch() or self._stoppage or self._slowness() or self._nothing()
        waiting = list(found.waiting)
        if found.state != "healthy":
            waiting += self._log.waiting()
        if self._hang and found.state in ("hung", "crashed"):
            waiting += self._hang.waiting
        suspects = self._placed(found.suspects)
        evidence = [*found.evidence, *self._circumstances(found, suspects)]
        return replace(found, suspects=suspects, waiting=list(map(self._places.of, waiting)), evidence=evidence)

    def _placed(self, suspects: Sequence[Suspect]) -> list[Suspect]:
        """With all that is known of each process, in order of rank. A whole host stands for its ranks."""
        placed: dict[Process, Suspect] = {}
        for suspect in suspects:
            process = self._places.of(suspect.process)
            ranks = self._places.on(process.host) if process.host and process == Process(host=process.host) else []
            placed |= {each: replace(suspect, process=each) for each in ranks or [process]}
        return [placed[each] for each in sorted(placed, key=lambda p: (p.rank is None, p.rank or 0, p.name))]

    @cached_property
    def _hang(self) -> Diagnosis | None:
        """As the dumps have it."""
        if not self._evidence.dumps:
            return None
        hang = Hang(self._evidence, self._groups)
        if not self._log.waiting() and (self._has_run() or not hang.is_evident()):
            return None
        found = hang.diagnosis()
        if hang.rests_on_missing_dumps() and (slow := self._by_lateness).suspects:
            suspects = [*slow.suspects, *found.suspects]  # the job may have been only slow
            return replace(found, suspects=suspects, evidence=[*found.evidence, *slow.evidence], is_one_of=True)
        return found

    def _has_run(self) -> bool:
        job = self._evidence.job
        return bool(self._has_moved or (job and job.state == "COMPLETED"))

    def _crash(self) -> Diagnosis | None:
        suspects = errors.first_errors(self._log)
        if all(each.cause == causes.MISMATCH for each in suspects):
            return None
        if owned := self._with_owner(suspects):
            suspects = [owned]
        elif not any(self._log.errors[each.process].is_fatal for each in suspects):
            suspects = list(filter(self._was_not_outlived, suspects))
        return Diagnosis("crashed", suspects) if suspects else None

    def _with_owner(self, suspects: Sequence[Suspect]) -> Suspect | None:
        """An error with no label before it belongs to the one rank that has exited."""
        if [each.process for each in suspects] != [Process()] or self._log.errors[Process()].has_gone_on:
            return None
        stopped = self._stoppage.suspects if self._stoppage else ()
        if [each.cause for each in stopped] != [causes.EXITED]:
            return None
        return replace(suspects[0], process=stopped[0].process)

    def _was_not_outlived(self, suspect: Suspect) -> bool:
        """Of an error that the program may have caught."""
        job = self._evidence.job
        if (self._evidence.looked_at and self._has_moved) or (job and job.state == "COMPLETED"):
            return False
        if self._places.of(suspect.process).rank in self._stopped_ranks:
            return True
        if self._log.errors[suspect.process].has_gone_on:
            return False
        if suspect.cause not in causes.OFTEN_CAUGHT:
            return True
        are_dumps_sound = self._evidence.dumps and not self._stoppage
        return not self._stopped_ranks and not are_dumps_sound

    @cached_property
    def _stopped_ranks(self) -> set[int | None]:
        return {self._places.of(each.process).rank for each in self._stoppage.suspects} if self._stoppage else set()

    def _mismatch(self) -> Diagnosis | None:
        if suspects := mismatches.in_dumps(self._groups):
            if self._has_moved and not self._log.waiting():
                return Diagnosis("unknown", suspects)
            return Diagnosis("hung", suspects, [Process(rank) for rank in self._evidence.dumps])
        noticed = [errors.as_suspect(*each) for each in self._log.errors.items() if each[1].meaning == causes.MISMATCH]
        if noticed:  # the one that notices may have been sent too much, by a rank that left no sign
            suspects = [*noticed, *(self._hang.suspects if self._hang else ())]
            return Diagnosis("crashed", [replace(each, cause=causes.MISMATCH) for each in suspects], is_one_of=True)
        return ras_counts.unmatched(self._reports)

    @cached_property
    def _stoppage(self) -> Diagnosis | None:
        """By the most direct evidence that names anyone."""
        exits = errors.early_exits(self._evidence)
        readings = (
            self._held_processes(),
            self._lost_processes(),
            errors.failed_connections(self._evidence),
            self._hang,
            self._standstill(),
            exits,
            errors.quiet_ranks(self._evidence),
        )
        found = [each for each in readings if each]
        if not found:
            return None
        best = next((each for each in found if each.suspects or each.blame == "hardware"), found[0])
        if exits and (both := [each for each in exits.suspects if each.process.rank in _ranks_of(best)]):
            return replace(best, state="crashed", suspects=both, is_one_of=False)
        return self._with_manner(replace(best, suspects=list(map(self._with_activity, best.suspects))))

    def _held_processes(self) -> Diagnosis | None:
        held, everyone = self._evidence.stopped, self._evidence.processes
        if not held or len(held) == len(everyone):  # a job may be suspended as a whole
            return None
        suspects = [Suspect(each, causes.FROZEN, "a signal or a debugger holds it") for each in held]
        return Diagnosis("hung", suspects, everyone)

    def _lost_processes(self) -> Diagnosis | None:
        lost = ras_counts.lost_processes(self._reports)
        return replace(lost, evidence=self._hang.evidence) if lost and self._hang else lost

    def _standstill(self) -> Diagnosis | None:
        """By RAS and the stacks."""
        is_stuck = self._has_moved is False or bool(self._log.waiting())
        if is_stuck and self._reports and ras_counts.is_uneven(self._reports[-1]):
            return ras_counts.standstill(self._reports)
        if not self._has_moved and (by_stacks := activity.outsiders(self._evidence.profiles)):
            return by_stacks
        if is_stuck and any(map(activity.is_spinning, self._evidence.gpus)):
            return Diagnosis("hung")
        return None

    def _with_activity(self, suspect: Suspect) -> Suspect:
        """A process that launches nothing may only be waiting for its own GPU."""
        process = self._places.of(suspect.process)
        for gpu in self._evidence.gpus:
            is_own = suspect.cause == causes.PROCESS_STOPPED and self._places.of(gpu.process) == process
            if is_own and activity.is_busy(gpu):
                detail = f"{suspect.detail}, and a kernel that is no collective keeps its GPU busy"
                suspect = replace(suspect, cause=causes.GPU_STOPPED, detail=detail)
        for profile in self._evidence.profiles:
            if not suspect.code and self._places.of(profile.process) == process:
                suspect = replace(suspect, code=activity.place_of(activity.usual_stack(profile)))
        return suspect

    def _with_manner(self, found: Diagnosis) -> Diagnosis:
        """A rank that went silent has exited if its peers lost their connections to it."""
        gone = (causes.SILENT, causes.FROZEN, causes.EXITED)
        is_explained = found.suspects and not any(each.cause in gone for each in found.suspects)
        if is_explained or not errors.have_sockets_closed(self._log):
            return found
        suspects = [replace(each, cause=causes.EXITED) if each.cause in gone else each for each in found.suspects]
        return replace(found, state="crashed", suspects=suspects)

    def _slowness(self) -> Diagnosis | None:
        if slowed := activity.slowed_gpus(self._evidence.gpus):
            suspects = [Suspect(process, causes.THROTTLED, detail) for process, detail in slowed.items()]
            return Diagnosis("slow", suspects, self._evidence.processes)
        if self._by_lateness.suspects:
            return self._by_lateness
        return self._by_waiting() or errors.slower_steps(self._log)

    @cached_property
    def _by_lateness(self) -> Diagnosis:
        return lateness.stragglers(self._evidence.dumps, self._groups, self._evidence.ranks())

    def _by_waiting(self) -> Diagnosis | None:
        """In a running job. The last stage of a pipeline rightly keeps the others waiting."""
        found = ras_counts.stragglers(self._reports) or activity.stragglers(self._evidence.profiles)
        if found and activity.has_pipeline(self._evidence.profiles):
            last = max(self._evidence.ranks(), default=None)
            suspects = [each for each in found.suspects if self._places.of(each.process).rank != last]
            return replace(found, suspects=suspects) if suspects else None
        return found

    def _nothing(self) -> Diagnosis:
        """A job is healthy only if something shows that it moved."""
        job = self._evidence.job
        if job and job.state in ("NODE_FAIL", "BOOT_FAIL"):
            return Diagnosis("crashed", blame_otherwise="hardware")
        if job and job.state in ("FAILED", "OUT_OF_MEMORY"):
            return Diagnosis("crashed")
        if self._reports and self._has_moved is None and (behind := ras_counts.far_behind(self._reports[-1])):
            return behind
        has_run = self._has_run() or (self._has_moved is None and self._do_dumps_clear_it())
        state: State = "healthy" if has_run and not self._evidence.unread else "unknown"
        return Diagnosis(state, evidence=self._by_lateness.evidence)

    def _do_dumps_clear_it(self) -> bool:
        dumps = self._evidence.dumps
        if len(dumps) < 2 or self._evidence.ranks() - dumps.keys() or not any(dump.times for dump in dumps.values()):
            return False
        if self._evidence.lacks_size() and not self._log.files:  # only a log would show that a higher rank was lost
            return False
        return not any(group.lacks_members for group in self._groups.values())

    def _circumstances(self, found: Diagnosis, suspects: list[Suspect]) -> list[str]:
        evidence, told = self._evidence, []
        if self._reports and not (found.suspects and ras_counts.has_moved(self._reports) is None):
            told.append(ras_counts.describe_movement(self._reports))
        if found.state == "hung" and self._has_moved is False and not self._log.waiting():
            told.append("A long pause, as for a checkpoint, looks the same. If in doubt, look again in some minutes.")
        if found.state in ("hung", "unknown"):
            told += activity.describe_stacks(
                [replace(p, process=self._places.of(p.process)) for p in evidence.profiles]
            )
        suspected = {each.process for each in suspects}
        for gpu in (gpu for gpu in evidence.gpus if self._places.of(gpu.process) in suspected):
            told.append(f"{gpu.process.host} {gpu.process.device}: {activity.describe_readings(gpu.readings)}.")
        if evidence.dumps and (missing := evidence.ranks() - evidence.dumps.keys() - evidence.unread_ranks):
            told.append(f"{capitalized(ranks_named(missing))} left no dump.")
        if found.state in ("healthy", "unknown") and not found.suspects and evidence.lacks_size():
            told.append("The dumps do not give the job's size. If it had more ranks, those are the suspects.")
        if found.state == "healthy" and evidence.dumps:
            told.append(f"In the dumps of {count(len(evidence.dumps), 'rank')}, none is stuck or steadily late.")
        if self._log.ending:
            told.append(f"Slurm ended it {self._log.ending}.")
        return told
