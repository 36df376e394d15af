"""An env that computes on the GPU. On a command line it is `cuda_envs:CudaCounter-v0`."""

import gymnasium as gym
import torch
from toy_envs import Counter


class CudaCounter(Counter):
    """Initialises CUDA in the process that constructs it, and draws from CUDA's generator there and in steps."""

    observation_space = gym.spaces.Box(-float("inf"), float("inf"), (1,))

    def __init__(self):
        super().__init__(length=5)
        self.noise_scale = 0.1 + torch.rand(1, device="cuda")

    def get_observation(self):
        return (self.t + self.noise_scale * torch.randn(1, device="cuda")).cpu().numpy()


gym.register("CudaCounter-v0", CudaCounter)
