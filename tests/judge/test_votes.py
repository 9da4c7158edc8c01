"""Like devices vote on digests. Each host has four."""

import pytest

from tests.judge import fleets


def voters(digests, **last):
    """One for each letter. `last` changes the columns of the last device."""
    rows = [fleets.row(n, 790, per_host=4, digest=f"setup-{each}") for n, each in enumerate(digests.replace(" ", ""))]
    return [*rows[:-1], rows[-1] | last]


@pytest.mark.parametrize(
    ("digests", "expected"),
    [
        ("aaaa aaaa", {}),
        ("aaaa aaba", {"GPU-6": "fail"}),
        ("aab", {"GPU-2": "fail"}),
        ("acaa aaba", {"GPU-1": "fail", "GPU-6": "fail"}),
        ("aaaa aaaa bbbb", {}),  # a host's software, which nothing recorded tells apart
        ("aaaa aaaa bbcb", {"GPU-10": "fail"}),
        ("aaaa aaaa b", {"GPU-8": "warn"}),
        ("aaaa ab", {"GPU-5": "fail"}),
        ("aaaa abcd", dict.fromkeys(["GPU-5", "GPU-6", "GPU-7"], "warn")),  # rather a kernel that does not repeat
        ("ab", {"GPU-0": "warn", "GPU-1": "warn"}),
    ],
)
def test_only_a_device_that_its_own_host_outvotes_fails(digests, expected):
    assert fleets.flagged(voters(digests)) == expected


@pytest.mark.parametrize(
    "difference",
    [{"software": '{"torch": "2.9"}'}, {"driver_version": "570"}, {"firmware_version": "96"}, {"digest": "other-b"}],
)
def test_other_software_is_no_bad_card(difference):
    found = [f for device in fleets.audit(voters("aaab", **difference)).devices for f in device.findings]
    assert not [f for f in found if f.cause in ("outvoted", "odd-digest")]


def test_two_hosts_that_differ_may_only_have_other_software():
    assert fleets.flagged(voters("ab", host="other")) == {}


@pytest.mark.parametrize(
    ("digests", "last", "unjudged"),
    [("aaab", {}, []), ("aaab", {"driver_version": "570"}, ["1 device"]), ("ab", {"host": "other"}, ["2 devices"])],
)
def test_a_note_counts_the_devices_that_the_vote_could_not_judge(digests, last, unjudged):
    notes = [note.partition(":")[0] for note in fleets.audit(voters(digests, **last)).notes if "vote" in note]
    assert notes == [f"The vote could not judge {devices}" for devices in unjudged]


def test_an_outvoted_card_stays_failed_after_a_clean_night():
    earlier = [row | {"run_id": "r1", "measured_at": fleets.row(0, 0, run=1)["measured_at"]} for row in voters("aaab")]
    review = fleets.review(voters("aaaa"), earlier)
    (incident,) = [each for each in review.memory.fleet().incidents() if not each.ended]
    assert (incident.part.device_id, incident.cause, incident.first.action) == ("GPU-3", "outvoted", "replace")
    assert "the digest b, and 3 like devices a, 3 of them in its host" in incident.first.evidence
