"""Made-up JSON dumps of gloo, with the timings that real jobs of each kind have."""

import json

import pytest

from tests.jobs.made_up import diagnosed, reading

DEFAULT = "0"


@pytest.fixture
def of_calls(tmp_path):
    def diagnose(calls_of, ranks=range(4), size=4, has_sends=False, gathers_from=0, is_in_last=False):
        """`calls_of` yields a rank's calls: the group, the operation, its size, and the time in ms."""
        for rank in ranks:
            entries, numbers = [], {}
            for group, operation, elements, at_ms in calls_of(rank):
                numbers[group] = numbers.get(group, 0) + 1
                entries.append(
                    {
                        "process_group": [group, "default_pg" if group == DEFAULT else "undefined"],
                        "pg_id": int(group),
                        "collective_seq_id": numbers[group],
                        "profiling_name": f"gloo:{operation}",
                        "input_sizes": [[elements]],
                        "output_sizes": [[gathers_from, elements]],
                        "time_created_ns": int(1.79e18 + at_ms * 1e6),
                        "retired": True,
                        "timeout_ms": 5000,
                    }
                )
            entries[-1]["retired"] = not is_in_last
            status = {DEFAULT: {"last_enqueued_collective": 999}} if has_sends else {}
            config = {"": {"ranks": str(list(range(size)))}}
            dump = {"pg_config": config, "pg_status": status, "entries": entries}
            (tmp_path / f"rank_{rank}.json").write_text(json.dumps(dump))
        return reading(diagnosed(tmp_path))

    return diagnose


@pytest.mark.parametrize(("late_ms", "expected"), [(0, ("healthy", None, [])), (30, ("slow", "unknown", [2]))])
def test_checkpoints_neither_make_a_straggler_nor_hide_one(of_calls, late_ms, expected):
    def calls(rank):
        for step in range(50):
            at = 70 * step + 300 * (step // 10)
            yield DEFAULT, "all_reduce", 8, at + late_ms * (rank == 2)
            if step % 10 == 9:
                yield DEFAULT, "barrier", 0, at + late_ms + 1 + 300 * (rank == 0)

    assert of_calls(calls) == expected


def test_buckets_that_are_launched_without_waiting_prove_no_clock_wrong(of_calls):
    def calls(rank):
        for step in range(50):
            yield from ((DEFAULT, "all_reduce", 8 + n, 90 * step + n + 30 * (rank == 2)) for n in range(2))

    assert of_calls(calls) == ("slow", "unknown", [2])


@pytest.mark.parametrize(("late", "ranks"), [((), []), ((0, 2), [0, 2])])
def test_a_stage_that_is_late_through_a_hidden_send_is_named_only_with_its_sender(of_calls, late, ranks):
    def calls(rank):
        for step in range(50):
            at = 120 * step + 50 * (rank // 2)
            yield str(1 + rank // 2), "all_reduce", 8, at + 30 * (rank in late)
            yield DEFAULT, "all_reduce", 8, at + 1 + 30 * bool(late)

    assert of_calls(calls, has_sends=True)[2] == ranks


def test_a_stage_that_seems_to_have_stopped_may_wait_for_a_sender_without_a_dump(of_calls):
    def calls(rank):
        return ((DEFAULT, "all_reduce", 8, 50 * step) for step in range(6 + (rank == 0)))

    assert of_calls(calls, ranks=(0, 2), size=3, has_sends=True) == ("hung", "unknown", [1, 2])


def test_a_rank_that_came_after_the_timeout_is_named_and_not_one_whose_dump_was_lost(of_calls):
    def calls(rank):
        return ((DEFAULT, "all_reduce", 8, 50 * step + 8000 * ((rank, step) == (1, 5))) for step in range(6))

    assert of_calls(calls, ranks=(0, 1, 3)) == ("hung", "job", [1])


def test_a_group_of_which_one_member_is_known_shows_that_dumps_are_missing(of_calls):
    def calls(rank):
        return ((group, "all_reduce", 8, 50 * step) for step in range(6) for group in ("1", str(2 + rank)))

    assert of_calls(calls, ranks=(0, 1), size=0)[0] != "healthy"


def test_the_highest_rank_is_missed_by_its_partner_though_all_have_stopped_in_another_group(of_calls):
    def calls(rank):
        for step in range(12):
            yield str(1 + rank // 2), "all_reduce", 8, 20 * step
            yield "3", "all_reduce", 8, 20 * step + 1

    assert of_calls(calls, ranks=range(3), size=0) == ("hung", "unknown", [3])


def test_a_group_that_has_done_its_work_is_not_blamed_for_another_that_lost_the_highest_rank(of_calls, tmp_path):
    def calls(rank):
        for step in range({0: 16, 1: 16, 2: 11, 3: 12}[rank]):
            yield str(1 + rank // 2), "broadcast", 8, 20 * step

    timeout = "[/gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 5000ms for recv operation to complete"
    for rank in (2, 3):
        (tmp_path / f"rank{rank}.log").write_text(f"RuntimeError: {timeout}\n")
    assert of_calls(calls, size=0)[2] == [4]


def test_a_straggler_with_a_wrong_clock_is_not_cleared_by_a_broadcast_before_its_delay(of_calls):
    def calls(rank):
        for step in range(60):
            at = 36 * step + 500 * rank
            yield DEFAULT, "all_reduce", 8, at + 15 * (rank == 2)
            yield "1", "broadcast", 8, at + 16

    assert of_calls(calls) == ("slow", "unknown", [2])


def test_a_delay_that_begins_after_a_few_steps_is_no_error_of_a_clock(of_calls):
    def calls(rank):
        for step in range(60):
            at = 20 * step + 15 * max(step - 3, 0) + 500 * rank
            yield DEFAULT, "all_reduce", 8, at + 15 * (rank == 2 and step >= 3)

    assert of_calls(calls) == ("slow", "unknown", [2])


def in_one_subgroup(operation):
    return lambda rank: (("1", operation, 8, 20 * step) for step in range(6))


@pytest.mark.parametrize(("members", "ranks"), [(2, []), (3, [2]), (4, [2, 3])])
def test_a_gather_shows_how_many_members_have_left_no_dump(of_calls, members, ranks):
    assert of_calls(in_one_subgroup("all_gather"), ranks=(0, 1), size=0, gathers_from=members)[2] == ranks


def test_a_gather_shows_that_a_group_of_some_ranks_has_lost_the_highest(of_calls):
    def calls(rank):
        return ((str(1 + rank // 3), "all_gather", 8, 20 * step) for step in range(6))

    assert of_calls(calls, ranks=range(5), size=0, gathers_from=3) == ("hung", "unknown", [5])


def test_a_collective_that_all_known_ranks_are_still_in_lacks_a_higher_one(of_calls):
    assert of_calls(in_one_subgroup("all_reduce"), ranks=(0, 1), size=0, is_in_last=True) == ("hung", "unknown", [2])


def test_a_job_of_unknown_size_is_healthy_only_if_it_has_no_more_ranks(of_calls, tmp_path):
    assert of_calls(in_one_subgroup("all_reduce"), ranks=(0, 1), size=0) == ("unknown", "unknown", [])
    (tmp_path / "job.log").write_text("step 1\n")
    story = diagnosed(tmp_path)["story"]
    assert story.startswith("The job is healthy, if it has only 2 ranks.") and "Check how many ranks" in story


def test_a_rank_that_is_named_only_for_its_missing_dump_may_have_lost_it(of_calls, tmp_path):
    of_calls(in_one_subgroup("all_reduce"), ranks=(0, 1, 3))
    assert diagnosed(tmp_path)["story"].startswith("The job hung: rank 2 went silent, unless its dump was only lost.")


def test_a_lost_dump_does_not_hide_a_straggler_and_the_headline_has_both(of_calls, tmp_path):
    def calls(rank):
        return ((DEFAULT, "all_reduce", 8, 70 * step + 30 * (rank == 1)) for step in range(50))

    assert of_calls(calls, ranks=(0, 1, 3))[2] == [1, 2]
    assert "rank 1 is slower than its peers; or rank 2 went silent" in diagnosed(tmp_path)["story"].splitlines()[0]


def test_ranks_that_wait_for_each_other_are_not_explained_by_a_lost_dump(of_calls):
    def calls(rank):
        for step in range(16 if rank > 2 else 6):
            is_astray = (rank, step) == (0, 5)
            yield DEFAULT if is_astray else str(1 + rank // 3), "barrier" if is_astray else "all_reduce", 8, 20 * step

    assert of_calls(calls, ranks=(0, 1, 2, 4, 5), size=6) == ("hung", "job", [0])


def test_a_rank_that_came_after_the_timeout_is_named_beside_a_lost_one_that_may_have_held_it(of_calls):
    def calls(rank):
        for step in range(6):
            yield str(1 + rank // 2), "broadcast", 8, 50 * step
            yield DEFAULT, "all_reduce", 8, 50 * step + 1 + 8000 * ((rank, step) == (3, 5))

    assert of_calls(calls, ranks=(0, 1, 3))[2] == [2, 3]


@pytest.mark.parametrize(
    ("operation", "size", "ranks"), [("broadcast", 0, [0, 4]), ("broadcast", 4, [0]), ("barrier", 0, [0])]
)
def test_a_rank_that_seems_to_have_stopped_after_a_broadcast_may_wait_there_for_an_unknown_one(
    of_calls, operation, size, ranks
):
    def calls(rank):
        for step in range(6):
            yield DEFAULT, operation, 8, 20 * step
            if (rank, step) != (0, 5):
                yield "1", "all_reduce", 8, 20 * step + 1

    assert of_calls(calls, size=size)[2] == ranks
