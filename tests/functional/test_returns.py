import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fulmen.functional.returns import compute_return_range, compute_vtrace
from fulmen.functional.scan import scan_backward, scan_by_doubling


@pytest.mark.parametrize("scan", [scan_backward, scan_by_doubling])
@given(length=st.integers(0, 33), num_envs=st.integers(1, 3), seed=st.integers(0, 99))
def test_scan_matches_the_expanded_sum_and_leaves_its_arguments_unchanged(scan, length, num_envs, seed):
    generator = torch.Generator().manual_seed(seed)
    terms, factors, uniform = torch.rand(3, length, num_envs, dtype=torch.float64, generator=generator)
    factors[uniform < 0.2] = 0
    expected = torch.zeros_like(terms)
    for start in range(length):
        for step in range(start, length):
            expected[start] += factors[start:step].prod(0) * terms[step]

    arguments = terms.clone(), factors.clone()
    torch.testing.assert_close(scan(*arguments), expected)
    assert torch.equal(arguments[0], terms) and torch.equal(arguments[1], factors)


@given(st.integers(1, 9), st.integers(0, 99))
def test_vtrace_matches_equation_1_of_the_paper(length, seed):
    generator = torch.Generator().manual_seed(seed)
    td_error, rho, trace, uniform = torch.rand(4, length, 1, generator=generator)
    ended, gamma, gae_lambda = uniform < 0.2, 0.9, 0.8
    expected = torch.zeros(length + 1, 1)
    for start in range(length):
        for step in range(start, length):
            expected[start] += (gamma * gae_lambda * trace[start:step]).prod() * rho[step] * td_error[step]
            if ended[step]:
                break

    advantage, correction = compute_vtrace(td_error, ended, rho, trace, gamma, gae_lambda)
    torch.testing.assert_close(correction, expected[:-1])
    torch.testing.assert_close(advantage, rho * (td_error + gamma * gae_lambda * ~ended * expected[1:]))


def test_return_range_stops_at_terminations():
    reward = torch.tensor([[1.0], [-4.0], [2.0], [8.0]])
    terminated = torch.tensor([[False], [True], [False], [False]])
    assert compute_return_range(reward, terminated, 0.5).tolist() == [-4, 8]
    assert compute_return_range(reward.to("meta"), terminated.to("meta"), 0.5).shape == (2,)
