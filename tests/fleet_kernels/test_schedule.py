import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet_kernels import schedule

GPC_SEATS = [9, 9, 8, 8, 8, 8, 8, 4]  # of one H100, whose other 4 clusters are in no GPC that can be found


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    m=st.integers(1, 9000),
    eighths=st.integers(1, 1200),
    gpc_seats=st.lists(st.integers(1, 9), max_size=8),
    spare_seats=st.integers(1, 4),
)
def test_the_tiles_cover_the_output_exactly_once(m, eighths, gpc_seats, spare_seats):
    clusters = sum(gpc_seats) + spare_seats
    plan = schedule.plan(m, 8 * eighths, clusters)
    waves = schedule.table(plan, gpc_seats)
    assert {len(wave) for wave in waves} == {clusters} or (len(waves) == 1 and len(waves[0]) < clusters)
    covered = np.zeros((-(-m // 256), eighths), dtype=int)
    for waves_left, wave in enumerate(reversed(waves)):
        width = plan.tail_width if waves_left < plan.tail_waves else 256
        for tile in wave:
            assert tile.row % 256 == tile.column % 8 == width % 8 == 0 and 64 <= width <= 256
            covered[tile.row // 256 :][:1, tile.column // 8 : (tile.column + width) // 8] += 1
    assert (covered == 1).all()


def test_a_half_empty_last_wave_is_spread_over_every_cluster():
    plan = schedule.plan(8192, 8192, clusters=66)  # 1024 tiles are 15.52 waves, and 13 + 3 × 216 / 256 is 15.53
    assert ([len(wave) for wave in plan.waves], plan.tail_waves, plan.tail_width) == (16 * [66], 3, 216)


def test_a_nearly_empty_last_wave_shares_with_the_one_before_it():
    plan = schedule.plan(16384, 16384, clusters=66)  # 62 waves and 4 tiles
    assert (len(plan.waves), plan.tail_waves, plan.tail_width) == (63, 2, 144)


def test_a_tail_takes_only_widths_that_the_instruction_has():
    assert [schedule.plan(4096, 4096, clusters=66, width_step=step).tail_width for step in (8, 16)] == [232, 240]


def test_full_waves_are_left_alone():
    plan = schedule.plan(8448, 4096, clusters=66)
    assert ([len(wave) for wave in plan.waves], plan.tail_width) == (8 * [66], 256)


def test_a_gpc_stays_with_one_row_of_tiles():
    waves = schedule.table(schedule.plan(2048, 16384, clusters=66), GPC_SEATS)
    for wave in waves[1:4]:
        assert [{tile.row for tile in wave[first : first + 8]} for first in (0, 9, 18)] == [{0}, {256}, {512}]


def test_the_cache_keeps_only_what_the_next_wave_reads():
    first, *_, last = schedule.table(schedule.plan(2048, 16384, clusters=66), GPC_SEATS)
    slices = (16 << 20) // ((2048 + 256) * 128)  # of all of A, and of the ninth tile of B, which two waves share
    assert {tile.a_kept for tile in first} == {slices}
    assert {(tile.column, tile.b_kept) for tile in first if tile.b_kept} == {(2048, slices)}
    assert not any(tile.a_kept or tile.b_kept for tile in last)
