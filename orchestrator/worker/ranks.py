"""How the processes of a collective find each other, and what one rank's trouble means for the others."""

import os
import socket
from collections.abc import Sequence

import psutil

from orchestrator.worker.jobs import Outcome, Rendezvous, not_ok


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
    """A rank that cannot start leaves the others hanging, and one that is killed for hanging makes them raise."""
    absent = next((outcome for outcome in outcomes if outcome["status"] in ("unavailable", "skipped")), None)
    hung = next((outcome for outcome in outcomes if outcome["status"] == "timeout"), None)

    def consequence(outcome: Outcome) -> Outcome:
        if absent and outcome["status"] in ("error", "timeout"):
            return outcome | not_ok("unavailable", f"another rank could not take part: {absent['message']}")
        return outcome | not_ok("timeout", hung["message"]) if hung and outcome["status"] == "error" else outcome

    return [consequence(outcome) for outcome in outcomes]
