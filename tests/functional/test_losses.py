import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fulmen.functional.accumulators import accumulate_observations
from fulmen.functional.losses import (
    compute_clipped_squared_error,
    compute_squared_error,
    standardize_values,
)
from fulmen.functional.moments import Moments
from fulmen.functional.schedules import compute_decay_factor, interpolate_linearly


def test_value_clipping_is_around_the_old_value():
    loss = compute_clipped_squared_error(
        torch.tensor([3.0, 3.0]), torch.tensor([1.0, 1.0]), torch.tensor([4.0, 0.0]), 0.5
    )
    assert loss.tolist() == [6.25, 9.0]


def test_no_gradient_flows_into_targets():
    value, old_value, target = (torch.tensor([number], requires_grad=True) for number in (3.0, 1.0, 4.0))
    loss = compute_squared_error(value, target) + compute_clipped_squared_error(value, old_value, target, 0.5)
    loss.backward()
    assert value.grad is not None and old_value.grad is None and target.grad is None


def test_standardize_ignores_rows_with_zero_weight():
    assert standardize_values(torch.tensor([1.0, 3.0])).tolist() == [-1, 1]
    assert standardize_values(torch.tensor([1.0, 99.0, 3.0]), torch.tensor([1.0, 0.0, 1.0]))[::2].tolist() == [-1, 1]
    assert standardize_values(torch.tensor([5.0])).tolist() == [5]


@given(st.integers(0, 20), st.sampled_from([0, 1e8]))
def test_merged_moments_equal_the_moments_of_all_rows(split, offset):
    rows = offset + np.random.default_rng(split).normal(size=(20, 3))
    merged = Moments.create_empty(3)
    for is_skipped in (np.arange(20) >= split, np.arange(20) < split):
        statistics = Moments.create_empty(3).convert_to_array()
        accumulate_observations(statistics, 0, rows[:, None], is_skipped[:, None])
        merged = merged.merge(Moments.from_array(statistics))
    assert merged.sample_count == 20
    np.testing.assert_allclose(merged.mean, rows.mean(0))
    np.testing.assert_allclose(merged.variance, rows.var(0), rtol=1e-6)


def test_schedules_match_literal_values():
    assert [compute_decay_factor(schedule, 0.25) for schedule in ("constant", "linear", "cosine")] == pytest.approx(
        [1, 0.75, 0.853553]
    )
    assert [interpolate_linearly(1, 0.1, progress, end_progress=0.5) for progress in (0, 0.25, 0.9)] == pytest.approx(
        [1, 0.55, 0.1]
    )
