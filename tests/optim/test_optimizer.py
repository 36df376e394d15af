import copy
import functools

import pytest
import torch
from torch import nn

import fulmen
from fulmen.optim.optimizer import FlatOptimizer, get_optimizer_class
from fulmen.runtime.migrations import migrate_config
from fulmen.runtime.ranks import Ranks

INPUTS = torch.randn(5, 2, 3, 3, generator=torch.Generator().manual_seed(0))


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 2)).to(memory_format=torch.channels_last)


def make_bound_optimizer(module, factory=torch.optim.Adam, lr=0.01, **options):
    optimizer = FlatOptimizer([module], factory, max_grad_norm=None)
    optimizer.bind_parameters(Ranks(), lr, **options)
    return optimizer


def take_steps(optimizer, network, step_count=1):
    """Step a `FlatOptimizer` or a torch optimizer on the mean squared output of `network`."""
    for _ in range(step_count):
        loss = network(INPUTS).square().mean()
        if isinstance(optimizer, FlatOptimizer):
            optimizer.step(optimizer.compute_gradient(loss))
        else:
            network.zero_grad()
            loss.backward()
            optimizer.step()


def get_lrs(optimizer):
    return pytest.approx([float(group["lr"]) for group in optimizer.optimizer.param_groups])


@pytest.mark.parametrize(
    "name", ["adam", "AdamW", "SGD", "rmsprop", "NAdam", "Adagrad", "Adafactor", "Rprop", "rmsproptf"]
)
def test_clipped_steps_match_a_plain_torch_loop(name):
    network, reference_network = make_network(), make_network()
    reference = get_optimizer_class(name)(reference_network.parameters(), lr=0.01)
    optimizer = FlatOptimizer([network], get_optimizer_class(name), max_grad_norm=0.1)
    optimizer.bind_parameters(Ranks(), lr=0.01)
    for _ in range(5):
        norm = optimizer.step(optimizer.compute_gradient(network(INPUTS).square().mean()))
        reference.zero_grad()
        reference_network(INPUTS).square().mean().backward()
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(reference_network.parameters(), 0.1))
        reference.step()
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())
    assert network[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_muon_receives_matrices():
    optimizer = make_bound_optimizer(network := make_network(), torch.optim.Muon)
    shapes = [tuple(tensor.shape) for tensor in optimizer.optimizer.param_groups[0]["params"]]
    assert shapes == [(3, 8), (1, 3), (2, 12), (1, 2)]
    take_steps(optimizer, network)
    assert not torch.equal(network[0].weight, make_network()[0].weight)


def test_frozen_and_unused_parameters_do_not_change():
    layers = nn.ModuleList([nn.Linear(1, 1) for _ in range(3)])
    layers[0].requires_grad_(False)
    initial_layers = copy.deepcopy(layers)
    optimizer = make_bound_optimizer(layers, functools.partial(torch.optim.SGD, momentum=0.9))
    optimizer.step(optimizer.compute_gradient(layers[1](layers[0](torch.ones(1))).sum()))
    is_unchanged = [torch.equal(new.bias, old.bias) for new, old in zip(layers, initial_layers, strict=True)]
    assert is_unchanged == [True, False, True]


def test_a_parameter_frozen_after_binding_stops_changing_immediately():
    optimizer = make_bound_optimizer(network := make_network(), torch.optim.AdamW)
    take_steps(optimizer, network)
    frozen_bias = network[2].bias.requires_grad_(False).clone()
    take_steps(optimizer, network)
    assert torch.equal(network[2].bias, frozen_bias)


def test_a_parameter_with_new_storage_is_still_trained():
    network, reference_network = make_network(), make_network()
    optimizer = make_bound_optimizer(network)
    for model in (network, reference_network):
        model[2].weight.data = model[2].weight.data / 2
    take_steps(optimizer, network, 3)
    take_steps(torch.optim.Adam(reference_network.parameters(), 0.01), reference_network, 3)
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())


@pytest.mark.parametrize("factory", [torch.optim.Adam, torch.optim.Adafactor])
def test_a_parameter_in_two_optimizers_is_trained_by_both(factory):
    network, reference_network = make_network(), make_network()
    optimizers = [make_bound_optimizer(module, factory) for module in (network, network[0])]
    references = [factory(module.parameters(), lr=0.01) for module in (reference_network, reference_network[0])]
    for optimizer, reference in 3 * list(zip(optimizers, references, strict=True)):
        take_steps(optimizer, network)
        take_steps(reference, reference_network)
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())


@pytest.mark.parametrize("factory", [torch.optim.Adam, torch.optim.Adafactor])
def test_the_critic_group_has_its_own_rate(factory):
    network, reference_network = make_network(), make_network()
    optimizer = make_bound_optimizer(network, factory, critic_parameters=network[0].parameters(), critic_lr=0.1)
    groups = [{"params": reference_network[2].parameters()}, {"params": reference_network[0].parameters(), "lr": 0.1}]
    take_steps(optimizer, network, 3)
    take_steps(factory(groups, lr=0.01), reference_network, 3)
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())
    optimizer.set_lr(0.5, 0.25)
    assert get_lrs(optimizer) == [0.5, 0.25]


def test_an_optimizer_of_only_or_no_critic_parameters_has_one_group():
    network = make_network()
    options = {"critic_parameters": list(network[0].parameters()), "critic_lr": 0.1}
    assert get_lrs(make_bound_optimizer(network[0], **options)) == [0.1]
    assert get_lrs(make_bound_optimizer(network[2], **options)) == [0.01]


def test_a_checkpoint_without_a_critic_group_is_refused_by_an_optimizer_with_one():
    network = make_network()
    saved = make_bound_optimizer(network).optimizer.state_dict()
    optimizer = make_bound_optimizer(network, critic_parameters=network[0].parameters(), critic_lr=0.1)
    with pytest.raises(fulmen.UsageError, match=r"algo\.critic_lr"):
        optimizer.optimizer.load_state_dict(saved)


@pytest.mark.parametrize("prepare", [lambda pair: pair, copy.deepcopy], ids=["original", "copy"])
def test_a_second_bind_keeps_the_state(prepare):
    network, reference_network = make_network(), make_network()
    take_steps(optimizer := make_bound_optimizer(network), network, 2)
    optimizer, network = prepare((optimizer, network))
    torch_optimizer = optimizer.optimizer
    assert optimizer.bind_parameters(Ranks(), 0.02) is torch_optimizer
    assert not optimizer.flat.find_relocated_parameters()
    take_steps(optimizer, network, 2)

    reference = torch.optim.Adam(reference_network.parameters(), 0.01)
    take_steps(reference, reference_network, 2)
    reference.param_groups[0]["lr"] = 0.02
    take_steps(reference, reference_network, 2)
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())


def test_added_modules_are_trained_after_the_next_bind():
    optimizer = make_bound_optimizer((network := make_network())[0])
    optimizer.add_modules(network[2])
    optimizer.bind_parameters(Ranks(), 0.01)
    take_steps(optimizer, network)
    assert not torch.equal(network[2].weight, make_network()[2].weight)


@pytest.mark.parametrize(("requested_lr", "expected_lr"), [(0.01, 0.005), (0.3, 0.3)])
def test_a_schedulers_rate_is_restored_unless_another_rate_is_requested(requested_lr, expected_lr):
    optimizer = make_bound_optimizer(network := make_network())
    assert not optimizer.has_scheduler
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer.optimizer, step_size=1, gamma=0.5)
    assert optimizer.has_scheduler
    take_steps(optimizer, network)
    scheduler.step()

    resumed = make_bound_optimizer(make_network(), lr=requested_lr)
    resumed.optimizer.load_state_dict(optimizer.optimizer.state_dict())
    resumed.set_lr(requested_lr)
    assert get_lrs(resumed) == [expected_lr]


@pytest.mark.parametrize(
    ("settings", "expected_values"),
    [
        ({}, [-3 / 6**0.5, -3 / 6**0.5 - 3 / 8**0.5]),  # the mean square goes from 1 to 5 and 7
        ({"momentum": 0.5}, [-3 / 6**0.5, -4.5 / 6**0.5 - 3 / 8**0.5]),
        ({"centered": True}, [-3 / 3.75**0.5, -3 / 3.75**0.5 - 3 / 2.9375**0.5]),
    ],
)
def test_rmsprop_tf_has_eps_inside_the_root_and_starts_at_one(settings, expected_values):
    parameter = torch.zeros(())
    optimizer = fulmen.RMSpropTF([parameter], lr=1.0, alpha=0.5, eps=1.0, **settings)
    for expected in expected_values:
        parameter.grad = torch.tensor(3.0)
        optimizer.step()
        assert parameter.item() == pytest.approx(expected)


def test_a_config_with_the_earlier_import_path_of_rmsprop_tf_is_migrated():
    config = migrate_config({"algo": {"optimizer": {"_target_": "fulmen.runtime.rmsprop.RMSpropTF"}}})
    assert config["algo"]["optimizer"]["_target_"] == f"{fulmen.RMSpropTF.__module__}.RMSpropTF"
