import itertools
import math

import pytest

from tasks import training
from tasks.spec import WrongResult


def test_a_loss_may_stall_and_rise_before_it_falls():
    losses = iter([5.0, 5.0, 5.3, 5.2, 5.1, 5.05, 4.9, math.nan])
    training.check_learning(losses.__next__)
    assert math.isnan(next(losses))


@pytest.mark.parametrize("losses", [[5.0], [5.0, 4.0], [5.0, 4.99999, 4.99998, 4.99997], [5.0, 4.0, math.inf]])
def test_a_loss_that_stands_jumps_about_or_overflows_is_wrong(losses):
    with pytest.raises(WrongResult):
        training.check_learning(itertools.cycle(losses).__next__)


def test_no_model_beats_guessing_on_random_tokens():
    training.check_fresh_loss(10.83, 32768, 50257)
    with pytest.raises(WrongResult, match="no model"):
        training.check_fresh_loss(10.0, 32768, 50257)
