import json

import pytest

from orchestrator.errors import UsageError
from tests.jobs.made_up import diagnosed, placed, reading, timed_out

LOST = "gpu{0}:10{0}:9 [0] misc/socket.cc:72 NCCL WARN socketProgress: Connection closed by remote peer {1}<41342>"
RETRIES = (
    "gpu{0}:10{0}:9 [0] transport/net_ib.cc:1698 NCCL WARN NET/IB: Got completion from peer 10.0.0.{1}<4567> with "
    "status=12 opcode=0 len=0 vendor err 129 (Recv) hca mlx5_{2}"
)
ADDRESS = "gpu{0}:10{0}:10{0} [0] NCCL INFO Bootstrap: Using eth0:10.0.0.{0}<0>"


def traceback(error, rank=None):
    lines = [
        "Traceback (most recent call last):",
        '  File "/job/train.py", line 27, in prepare',
        "    load(x)",
        '  File "/venv/lib/python3.12/site-packages/lib/io.py", line 4, in load',
        error,
    ]
    return [line if rank is None else f"[rank{rank}]: {line}" for line in lines]


@pytest.fixture
def of_log(tmp_path):
    def diagnose(*lines, size=4, **options):
        (tmp_path / "job.out").write_text("\n".join([*(placed(rank, size) for rank in range(size)), *lines]), **options)
        return diagnosed(tmp_path / "job.out")

    return diagnose


@pytest.mark.parametrize(
    ("error", "cause", "blame"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "out-of-memory", "job"),
        ("torch.AcceleratorError: CUDA error: device-side assert triggered", "assertion", "job"),
        ("data.BadShard: no such shard", "exception", "job"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "bad-access", "job"),
        ("RuntimeError: CUDA error: unspecified launch failure", "gpu-error", "unknown"),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "gpu-fault", "hardware"),
    ],
)
def test_the_first_error_counts_and_not_those_that_follow_from_it(of_log, error, cause, blame):
    later = traceback("RuntimeError: CUDA error: unknown error", 0)
    found = of_log(*traceback(error, 2), LOST.format(0, "gpu2"), *later, timed_out(1))
    assert reading(found) == ("crashed", blame, [2]) and found["waiting"] == [0, 1]
    assert [found["suspects"][0][key] for key in ("host", "cause", "code")] == [
        "gpu2",
        cause,
        "/job/train.py:27 in prepare",
    ]


def as_docker_stores(line):
    record = {"log": f"{line}\n", "stream": "stderr", "time": "2026-12-31T08:03:49.777Z"}
    return json.dumps(record, separators=(",", ":")).replace("<", "\\u003c").replace(">", "\\u003e")


@pytest.mark.parametrize(
    "wrap",
    [
        as_docker_stores,
        lambda line: json.dumps({"_PID": "7", "MESSAGE": line, "PRIORITY": "6"}),
        lambda line: f"2026-12-31T08:03:49.777123456Z stderr F {line}",
    ],
)
def test_a_log_reads_the_same_as_a_containers_runtime_or_the_journal_stores_it(tmp_path, wrap):
    lines = [*(placed(rank, 4) for rank in range(4)), "é" * 300_000, *traceback('KeyError: "é\\x"', 2)]
    lines += [LOST.format(0, "gpu2"), timed_out(1)]
    (tmp_path / "plain.log").write_text("\n".join(lines))
    (tmp_path / "1a2b-json.log").write_text("\n".join(map(wrap, lines)))
    assert reading(found := diagnosed(tmp_path / "1a2b-json.log")) == ("crashed", "job", [2])
    assert found == diagnosed(tmp_path / "plain.log")


@pytest.mark.parametrize(
    "label", ["2: ", "  2: ", "[1,2]<stderr>:", "[2] ", "0: [default2]:[rank2]: ", "\x1b[31m[rank2]:"]
)
def test_any_launchers_label_gives_the_rank(tmp_path, label):
    (tmp_path / "job.out").write_text("\n".join(label + line for line in traceback("KeyError: 'x'")))
    assert reading(diagnosed(tmp_path)) == ("crashed", "job", [2])


def test_a_task_that_starts_several_ranks_is_not_taken_for_one(tmp_path):
    (tmp_path / "job.out").write_text("1: [default3]:RuntimeError: CUDA error: unknown error")
    (suspect,) = diagnosed(tmp_path)["suspects"]
    assert suspect["rank"] is None and suspect["message"].startswith("Local rank 3")


@pytest.mark.parametrize("options", [{}, {"encoding": "utf-16"}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_the_rank_that_did_not_time_out_is_the_suspect(of_log, options):
    assert reading(of_log(*map(timed_out, (0, 1, 2)), **options)) == ("hung", "unknown", [3])


def test_when_all_timed_out_nobody_is_picked(of_log):
    assert reading(of_log(*map(timed_out, range(4)))) == ("hung", "unknown", [])


def test_a_log_for_each_rank_is_known_by_its_name(tmp_path):
    for rank in (0, 1, 3):
        (tmp_path / f"out-{rank}.log").write_text(
            "\n".join(traceback("RuntimeError: Timed out waiting 3000ms for recv"))
        )
    assert reading(diagnosed(tmp_path)) == ("hung", "unknown", [2])


def test_an_exception_that_the_job_outlived_is_no_crash(of_log):
    caught = [f"1: {line}" for line in traceback("ConnectionError: the metrics server is away")]
    steps = [f"0: step {step} loss 0.1" for step in range(5)]
    assert reading(of_log(*caught, *steps)) == ("unknown", "unknown", [])
    assert reading(of_log(*caught, *steps, *map(timed_out, (0, 1, 2))))[2] == [3]


@pytest.mark.parametrize(
    "lines",
    [
        ["srun: error: gpu2: task 2: Killed", "srun: Terminating StepId=7.0", "srun: error: gpu3: task 3: Killed"],
        ["mpirun noticed that process rank 2 with PID 0 on node gpu2 exited on signal 9 (Killed)."],
        [
            *("Failures:", "  host      : gpu3", "  rank      : 3 (local_rank: 0)", "  exitcode  : -9 (pid: 103)"),
            "Root Cause (first observed failure):",
            *("  host      : gpu2", "  rank      : 2 (local_rank: 0)", "  exitcode  : -9 (pid: 102)"),
        ],
    ],
)
def test_a_launcher_tells_which_rank_was_killed(of_log, lines):
    found = of_log(LOST.format(0, "gpu1"), *lines)
    assert reading(found) == ("crashed", "unknown", [2]) and found["suspects"][0]["cause"] == "killed"


def test_what_follows_a_cancellation_blames_nobody(of_log):
    cancelled = "slurmstepd: error: *** JOB 7 ON gpu0 CANCELLED AT 2026-12-31T08:00:00 DUE TO TIME LIMIT ***"
    found = of_log(cancelled, LOST.format(0, "gpu1"), "srun: error: gpu1: task 1: Killed")
    assert reading(found)[2] == [] and "due to time limit" in found["story"]


@pytest.mark.parametrize(
    ("pairs", "ranks"), [([(0, 2), (1, 2), (2, 3)], [2]), ([(0, 2)], [0, 2]), ([(0, 1), (2, 3)], [])]
)
def test_the_end_that_failed_connections_have_in_common_is_blamed(of_log, pairs, ranks):
    found = of_log(*map(ADDRESS.format, range(4)), *(RETRIES.format(own, peer, 5) for own, peer in pairs))
    assert reading(found) == ("crashed", "hardware", ranks)


def test_a_connection_that_failed_because_its_peer_crashed_is_no_bad_link(of_log):
    lines = (*map(ADDRESS.format, range(4)), *traceback("KeyError: 1", 2), RETRIES.format(0, 2, 5))
    assert reading(of_log(*lines)) == ("crashed", "job", [2])


def test_steps_that_have_become_longer_are_slow_and_a_single_long_one_is_not(of_log):
    def steps(*times):
        return of_log(*(f"iteration 7 | elapsed time per iteration (ms): {time} |" for time in times))

    assert reading(steps(1050, 1051, 1049, 1100, 1111, 1110)) == ("slow", "unknown", [])
    assert steps(1050, 1051, 1049, 1050, 1052, 9000)["state"] == "unknown"


STEPS = ["0: {'loss': 1.2}", "0:  4%|#  | 4/100 [00:01<00:30,  3.1it/s]", "0: step 9"]


def labelled(task, lines):
    return [f"{task}: {line}" for line in lines]


def summary(host, rank, code):
    """As torchrun ends."""
    return [
        "Traceback (most recent call last):",
        '  File "/venv/site-packages/torch/distributed/run.py", line 9, in run',
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        "Root Cause (first observed failure):",
        f"  host      : {host}",
        f"  rank      : {rank} (local_rank: {rank % 2})",
        f"  exitcode  : {code} (pid: {100 + rank}) ",
    ]


@pytest.mark.parametrize(
    "lines",
    [
        labelled(1, ["Exception ignored in: <function Loader.__del__>", *traceback("AssertionError: not a child")]),
        labelled(1, ["--- Logging error ---", *traceback("ValueError: I/O operation on closed file.")]),
        labelled(1, ["Traceback (most recent call last):", '  File "u.py", line 3, in _run_finalizers', "OSError: x"]),
        ["1: CUDA out of memory. Trying a batch of 8", *STEPS],
        [LOST.format(1, "gpu0"), *STEPS],
        [LOST.format(1, "gpu0").replace("misc/socket.cc:72 NCCL WARN", "NCCL INFO")],
    ],
)
def test_what_healthy_jobs_print_blames_nobody(of_log, lines):
    assert reading(of_log(*lines)) == ("unknown", "unknown", [])


@pytest.mark.parametrize(
    "lines",
    [
        ["gpu1:101:9 [0] net_ib.cc:9 NCCL WARN NET/IB : mlx5_7:1 Got async event : port error", *STEPS],
        labelled(1, traceback("ImportError: no apex")),
    ],
)
def test_a_trouble_that_a_rank_outlived_does_not_explain_a_later_hang(of_log, lines):
    assert reading(of_log(*lines, *map(timed_out, range(3)))) == ("hung", "unknown", [3])


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`", "gpu-error"),
        ("RuntimeError: No CUDA GPUs are available", "gpu-error"),
        ("torch.distributed.DistBackendError: NCCL error in: x.cpp:1, unhandled system error", "system-error"),
        ("OSError: [Errno 5] Input/output error", "system-error"),
    ],
)
def test_an_exception_that_the_hardware_may_have_caused_is_not_put_down_to_the_job(of_log, error, cause):
    found = of_log(*traceback(error, 2))
    assert reading(found) == ("crashed", "unknown", [2]) and found["suspects"][0]["cause"] == cause


def test_an_error_repeated_without_a_label_is_no_further_process(of_log):
    error = "CUDA error: device-side assert triggered"
    assert reading(of_log(*traceback(f"RuntimeError: {error}", 2), f"  what():  {error}"))[2] == [2]
    assert reading(of_log(*map(timed_out, range(3)), "  what():  " + timed_out(1).partition("] ")[2]))[2] == [3]


def test_of_errors_in_separate_files_the_first_in_time_counts(tmp_path):
    for rank, time, error in ((0, "08:09:00", "unspecified launch failure"), (1, "08:01:00", "uncorrectable ECC")):
        (tmp_path / f"rank{rank}.log").write_text(f"[rank{rank}]:[E0301 {time}.1 Group.cpp:1] CUDA error: {error}")
    assert reading(diagnosed(tmp_path)) == ("crashed", "hardware", [1])


@pytest.mark.parametrize(("code", "cause"), [(-9, "killed"), (3, "exited")])
def test_torchrun_under_srun_tells_which_rank_ended_first(tmp_path, code, cause):
    lost = traceback("RuntimeError: Connection closed by peer [10.0.0.1]:4", 0)
    srun = "srun: error: n1: task 1: Exited with exit code 1"
    lines = [*labelled(0, [*lost, *summary("n0", 0, 1)]), *labelled(1, summary("n1", 3, code)), srun]
    (tmp_path / "job.out").write_text("\n".join(lines))
    found = diagnosed(tmp_path)
    assert reading(found) == ("crashed", "unknown", [3]) and found["waiting"] == [0]
    assert (found["suspects"][0]["host"], found["suspects"][0]["cause"]) == ("n1", cause)


@pytest.mark.parametrize(
    ("lines", "blame", "ranks"),
    [
        (["srun: error: gpu2: tasks 2-3: Killed"], "unknown", [2, 3]),
        (["srun: error: gpu2: task 2: Exited with exit code 1", LOST.format(0, "gpu2")], "unknown", [2]),
        ([*traceback("KeyError: 1"), "srun: error: gpu2: task 2: Exited with exit code 1"], "job", [2]),
        (["srun: error: gpu0: tasks 0-3: Exited with exit code 1"], "unknown", []),
        (
            ["*** JOB 7 CANCELLED AT 08:00 DUE TO NODE FAILURE ***", "srun: error: Node failure on gpu2"],
            "hardware",
            [2],
        ),
        (["*** STEP 7.0 CANCELLED AT 08:00 ***", placed(0, 4), *traceback("KeyError: 1", 2)], "job", [2]),
    ],
)
def test_what_slurm_says_of_the_end(of_log, lines, blame, ranks):
    assert reading(of_log(*lines)) == ("crashed", blame, ranks)


@pytest.mark.parametrize(("pairs", "ranks"), [([(0, 2), (1, 2), (2, 0), (2, 1)], [2]), ([(0, 2), (2, 0)], [0, 2])])
def test_the_common_end_is_found_though_the_log_does_not_say_whose_the_addresses_are(of_log, pairs, ranks):
    assert reading(of_log(*(RETRIES.format(own, peer, 5) for own, peer in pairs))) == ("crashed", "hardware", ranks)


def test_the_logs_of_two_jobs_are_refused(tmp_path):
    for job in (4711, 4712):
        (tmp_path / f"slurm-{job}.out").write_text(timed_out(job % 2))
    with pytest.raises(UsageError, match="logs of two jobs"):
        diagnosed(tmp_path)
