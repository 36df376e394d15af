import copy

import numpy as np
import torch
from gymnasium import spaces

import fulmen
from fulmen.buffers.steps import Steps

SPACES = fulmen.Spaces(spaces.Dict(image=spaces.Box(0, 255, (8, 8), np.uint8)), spaces.Discrete(2))


def test_arrays_and_heads_are_cached_views_of_the_tensors():
    steps = Steps.allocate(SPACES, length=4, num_envs=3)
    assert steps.head(2) is steps.head(2) and steps.arrays is steps.arrays
    steps.head(2).arrays.obs["image"][:] = 7
    steps.arrays.head(1).truncated[:] = True
    assert steps.obs["image"].dtype == torch.uint8
    assert steps.obs["image"][:, 0, 0, 0].tolist() == [7, 7, 0, 0]
    assert steps.ended[:, 0].tolist() == [True, False, False, False]
    assert (steps.head(2).length, steps.head(2).row_count) == (2, 6)


def test_a_copy_has_views_of_its_own_tensors():
    original = Steps.allocate(SPACES, length=4, num_envs=1)
    original.arrays.reward[0] = 1
    duplicate = copy.deepcopy(original)
    duplicate.arrays.reward[1] = 2
    assert duplicate.reward.ravel().tolist() == [1, 2, 0, 0]
    assert original.reward.ravel().tolist() == [1, 0, 0, 0]
