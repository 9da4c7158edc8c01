"""The first reference: the other devices of the same model, on the same case."""

import numpy as np
import pandas as pd

from orchestrator.audit.cases import NATURAL_SPREADS

ENOUGH_TO_SHOW_A_SPREAD = 8
_WIDEST_HEALTHY_SPREAD = 0.025  # 392 V100s show 1.7%


def centre_and_spread(logs: pd.Series, groups: pd.Series) -> tuple[pd.Series, pd.Series]:
    """For each element, its group's median and robust standard deviation.

    Of two middle values the faster is the centre, and the smaller deviation the spread: so the slower of two
    devices is judged by the faster, and half a fleet may be slow without hiding it.
    """
    centre = groups.map(logs.groupby(groups).quantile(0.5, interpolation="higher"))
    deviation = (logs - centre).abs().groupby(groups).quantile(0.5, interpolation="lower")
    return centre, 1.4826 * groups.map(deviation)


def believable(spread: pd.Series, natural: pd.Series, measured: pd.DataFrame) -> pd.Series:
    """Limits a spread that few values show: the fault itself may have widened it, and would hide in it."""
    widest = np.maximum(2 * natural, _WIDEST_HEALTHY_SPREAD)
    return spread.where(measured.is_shared, np.minimum(spread, widest))


def with_peers(measured: pd.DataFrame) -> pd.DataFrame:
    """Adds `peers` (how many), their `peer_rate`, and their relative `peer_spread`."""
    centre, spread = centre_and_spread(np.log(measured.value), measured.work)
    groups = measured.groupby("work")
    hosts = groups.host.transform("nunique")
    peers = groups.value.transform("size").mask(measured.is_network, hosts) - 1
    natural = measured.nature.map({name: between_hosts for name, (between_hosts, _) in NATURAL_SPREADS.items()})
    natural = natural.astype(float) * np.where((hosts >= ENOUGH_TO_SHOW_A_SPREAD) & ~measured.on_cpu, 0.5, 1)
    spread = spread.where(peers + 1 >= ENOUGH_TO_SHOW_A_SPREAD, believable(spread, natural, measured))
    return measured.assign(peers=peers, peer_rate=np.exp(centre).where(peers > 0), peer_spread=np.fmax(spread, natural))
