"""What a run's own rates show where nothing is declared: how far like subjects scatter, and a host's unlike routes.

A declared spread is never widened, unless the work is shared. Otherwise many faults would excuse each other.
"""

from orchestrator.judge import rule
from orchestrator.store.database import Database

_DENSITY = 0.36  # of normal rates, per deviation, around the usual one of them
_UNLIKE = 0.95  # of its ends' best, under which a link has another route than that one
_PCIE_GB_PER_S = 128  # the most that PCIe 5 carries both ways
_LONGER_ROUTE = 0.65  # of a host's best link over PCIe. A GPU that has lost lanes or a generation has half, or less
_LONGER_WAIT = 0.33  # the same for a latency, which depends on little but the route
_OPEN = "(spread is null or is_shared)"

# It follows from how close the sorted rates usually lie. Slow subjects lie apart from the others, and so do unlike
# routes, so they hardly widen it. A few rates may agree by chance, which `most_scatter` allows for.
_SCATTERS = f"""
select work, least(scatter, {rule.SHARED_NOISE}) as scatter, scatter * (1 + 24 / size) as most_scatter
from (
    select work, size, quantile_disc(gap, 0.5) * (size + 1) * {_DENSITY} as scatter
    from (
        select work, size, greatest(size // 12, 2) as step,
            ln(value / lag(value, step) over (partition by work order by value)) / step as gap
        from (select work, value, count(*) over (partition by work) as size from measured where {_OPEN})
        where size >= {rule.ENOUGH_TO_SHOW_NOISE})
    group by work, size)"""

_LINKS = f"""
select work, host_id, value, device_id, peer_device_id, unit
from measured join (
    select row_id, device_id, peer_device_id, unit from run
    where subject = 'link' and not is_network and not has_like_routes) using (row_id)
where {_OPEN}"""

# A faulty GPU is slow with all of its partners, and a faulty link is rare. So where a quarter of the links are slower
# than the best of both their ends, that is how the host is built. Most of those take the longest route.
_ROUTES = f"""
select work, quantile_disc(value, 0.5) filter (is_far) as far_rate
from (
    select work, value, value < {_UNLIKE} * least(
        max(value) over (partition by work, host_id, device_id),
        max(value) over (partition by work, host_id, peer_device_id)) as is_far
    from ({_LINKS}))
group by work having avg(is_far::int) >= 0.25"""

# Over PCIe, a sound GPU that is alone on its socket or switch is slower with all partners too, but only a little. That
# excuses no other host, nor a host that is slow as a whole. It still warns unless a quarter of the hosts are like it.
_LONE_ROUTES = f"""
select work, host_id, route_share,
    greatest(route_share, quantile_disc(route_share, 0.25) over (partition by work)) as usual_route_share
from (
    select work, host_id,
        coalesce(min(value / best) filter (value / best between longest and {_UNLIKE}), 1) as route_share
    from (
        select *, max(value) over (partition by work, host_id) as best,
            case when unit = 'GB/s' and best < {_PCIE_GB_PER_S} then {_LONGER_ROUTE}
                when unit = '1/s' then {_LONGER_WAIT} end as longest
        from ({_LINKS}))
    group by work, host_id)
qualify route_share < 1"""


def add_scatter(db: Database) -> None:
    """Makes the tables `scatters`, `routes` and `lone_routes`."""
    db.execute("create table scatters (work ubigint, scatter double, most_scatter double)")
    db.execute("create table routes (work ubigint, far_rate double)")
    db.execute("create table lone_routes (work ubigint, host_id ubigint, route_share double, usual_route_share double)")
    if db.has(f"measured where {_OPEN}"):
        db.execute(f"insert into scatters {_SCATTERS}; insert into routes {_ROUTES}")
        db.execute(f"insert into lone_routes {_LONE_ROUTES}")
