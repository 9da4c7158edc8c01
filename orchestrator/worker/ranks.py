"""How the processes of a collective find each other, and what one rank's trouble means for the others."""

import os
import re
import socket
from collections.abc import Sequence

import psutil

from orchestrator.worker.jobs import Outcome, Rendezvous, not_ok

_LOST_PEER = re.compile(r"(?i)(closed|reset) by peer|remote process|connection was likely closed|broken pipe")


def within_this_host(ranks: int) -> Rendezvous:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return Rendezvous("127.0.0.1", free.getsockname()[1], ranks, first_rank=0, own_address="127.0.0.1")


def environment(rendezvous: Rendezvous, place: int) -> dict[str, str]:
    """torch.distributed's variables for the rank that has this place among its host's."""
    variables = {
        "MASTER_ADDR": rendezvous.address,
        "MASTER_PORT": str(rendezvous.port),
        "WORLD_SIZE": str(rendezvous.ranks),
        "RANK": str(rendezvous.first_rank + place),
    }
    # Left to themselves, the libraries go by the host's name, which many systems resolve to a loopback address.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == rendezvous.own_address for entry in addresses):
            variables |= {
                name: os.environ.get(name, interface) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
            }
    return variables


def reconcile(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Takes the ranks' outcomes in the order in which they came, and spares those that another rank brought down."""

    def is_secondary(outcome: Outcome) -> bool:
        return outcome["status"] == "timeout" or (
            outcome["status"] == "error" and _LOST_PEER.search(outcome["message"]) is not None
        )

    troubles = [outcome for outcome in outcomes if outcome["status"] != "ok"]
    if troubles and troubles[0]["status"] == "timeout":  # the first to be killed for hanging makes the others raise
        return [o | not_ok("timeout", troubles[0]["message"]) if o["status"] == "error" else o for o in outcomes]
    if cause := next((outcome for outcome in troubles if not is_secondary(outcome)), None):
        spared = not_ok("unavailable", f"another rank dropped out: {cause['message']}")
        return [outcome | spared if is_secondary(outcome) else outcome for outcome in outcomes]
    return list(outcomes)
