import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fulmen.analysis.statistics import bootstrap_estimate, compute_improvement_probability, compute_interquartile_mean


def test_statistics_match_literal_values():
    assert compute_interquartile_mean(np.array([100, 1, 2, 3, 4, 5, 6, -50])) == 3.5
    assert compute_improvement_probability(np.array([1, 2, 3]), np.array([2, 0])) == 0.75
    assert bootstrap_estimate(compute_interquartile_mean, np.array([7.0])) == (7, None, None)
    assert bootstrap_estimate(compute_interquartile_mean, np.array([1.0, 3.0])) == (2, 1, 3)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 99))
def test_point_estimates_match_naive_loops(first_size, second_size, seed):
    rng = np.random.default_rng(seed)
    first, second = rng.integers(6, size=first_size), rng.integers(6, size=second_size)
    middle = sorted(first)[first_size // 4 : first_size - first_size // 4]
    assert compute_interquartile_mean(first) == pytest.approx(sum(middle) / len(middle))
    outcomes = [1 if a > b else 0.5 if a == b else 0 for a in first for b in second]
    assert compute_improvement_probability(first, second) == pytest.approx(sum(outcomes) / len(outcomes))


@pytest.mark.parametrize(
    ("statistic", "sample_count", "expected"),
    [(compute_interquartile_mean, 1, (-0.5447, 0.2355)), (compute_improvement_probability, 2, (0.2575, 0.62))],
)
def test_intervals_match_scipy(statistic, sample_count, expected):
    """`expected` is from `scipy.stats.bootstrap(samples, statistic, method="percentile", rng=1)`.

    SciPy is not installed for the tests: torchmetrics would import it, which adds a fifth to each process's start-up.
    """
    samples = np.random.default_rng(0).normal(size=(sample_count, 20))
    assert bootstrap_estimate(statistic, *samples)[1:] == pytest.approx(expected, abs=0.03)


def test_a_band_is_the_interval_at_each_point():
    curves = np.random.default_rng(0).normal(size=(3, 6))
    band = np.array(bootstrap_estimate(compute_interquartile_mean, curves))
    np.testing.assert_allclose(band.T, [bootstrap_estimate(compute_interquartile_mean, point) for point in curves])
