import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fulmen.functional.losses import compute_huber_loss
from fulmen.functional.targets import compute_td_target, project_distribution


def test_projection_matches_literal_values():
    atoms = torch.tensor([[0.0, 2.0, 4.0], [-9.0, 0.5, 9.0]])
    projected = project_distribution(torch.tensor([0.0, 2.0, 4.0]), atoms, torch.tensor([[0.25, 0.5, 0.25]] * 2))
    assert projected.tolist() == [[0.25, 0.5, 0.25], [0.625, 0.125, 0.25]]


@given(st.integers(0, 999))
def test_projection_keeps_the_mass_and_the_mean_of_the_clipped_atoms(seed):
    torch.manual_seed(seed)
    support, atoms, probabilities = torch.linspace(-2, 3, 11), 2 * torch.randn(4, 7), torch.randn(4, 7).softmax(1)
    projected = project_distribution(support, atoms, probabilities)
    torch.testing.assert_close(projected.sum(1), torch.ones(4))
    torch.testing.assert_close(projected @ support, (probabilities * atoms.clamp(-2, 3)).sum(1))


def test_td_target_has_no_gradient_and_huber_loss_matches_literal_values():
    next_value = torch.tensor([1.0, 8.0], requires_grad=True)
    target = compute_td_target(torch.zeros(2), torch.full((2,), 0.5), next_value)
    assert not target.requires_grad
    assert compute_huber_loss(torch.zeros(2), target).tolist() == pytest.approx([0.125, 3.5])
