"""Opening a device."""

import contextlib
import os
from dataclasses import replace

import pytest
import torch

from orchestrator.worker import frameworks
from tasks.spec import Unavailable
from tests.support import H100


@pytest.mark.parametrize(("gpus", "threads"), [(1, 48), (8, 6), (64, 1)])
def test_a_gpus_process_takes_only_its_share_of_the_cores(monkeypatch, gpus, threads):
    chosen = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(48)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 96)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    with contextlib.suppress(Unavailable):  # the card is not here
        frameworks.open_device("torch", replace(H100, node_devices=gpus))
    assert chosen == [threads]
