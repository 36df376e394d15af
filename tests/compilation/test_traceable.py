import pytest
import torch
from torch import nn

import fulmen
from fulmen.compilation.tape import Tape
from fulmen.compilation.traceable import find_untraceable_module, is_traceable


@fulmen.traceable
class Declared(nn.Sequential):
    pass


class Undeclared(Declared):
    pass


def test_declared_and_stock_classes_are_traceable():
    assert is_traceable(Declared(nn.Linear(1, 1), nn.Dropout(), nn.Sequential(Declared())))


def test_a_subclass_does_not_inherit_the_declaration():
    assert find_untraceable_module(Declared(Undeclared())) == "Undeclared is not declared with @fulmen.traceable"


def test_a_hook_or_an_overridden_method_prevents_tracing():
    with_hook, with_override = Declared(), Declared()
    with_hook.register_forward_hook(print)
    with_override.forward = print
    assert "hook" in find_untraceable_module(with_hook)
    assert "forward" in find_untraceable_module(with_override)


def test_only_a_module_class_can_be_declared():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        fulmen.traceable(print)


@pytest.mark.parametrize(("module", "expected_call_count"), [(Declared(), 1), (Undeclared(), 3)])
def test_a_tape_replays_only_a_traceable_module(module, expected_call_count):
    inputs, outputs, calls = torch.zeros(4), torch.zeros(2, 4), []

    def compute_outputs():
        calls.append(None)
        first_half, second_half = inputs.float().chunk(2)
        outputs[0].copy_(torch.cat(tensors=[second_half, first_half], dim=0))
        outputs[1] = torch.add(inputs, other=inputs.max(0).values, alpha=2)

    tape = Tape(compute_outputs, module)
    for offset in range(3):
        inputs.copy_(torch.arange(4.0) + offset)
        tape()
    assert outputs.tolist() == [[4, 5, 2, 3], [12, 13, 14, 15]]
    assert len(calls) == expected_call_count
