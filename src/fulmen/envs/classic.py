"""Gymnasium's CartPole-v1, Pendulum-v1 and Acrobot-v1 as `TensorEnv`s, in float32."""

import functools
import math
from typing import Any, ClassVar, override

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from fulmen.envs.tensor_env import TensorEnv


class _ClassicTask(TensorEnv):
    """A state is [envs, size], with the elements of the `state` of Gymnasium's env, which also draws the frames."""

    gymnasium_id: ClassVar[str]

    @functools.cached_property
    def _renderer(self) -> Any:
        renderer = gym.make(self.gymnasium_id, render_mode="rgb_array").unwrapped
        renderer.reset()
        return renderer

    @override
    def render_frame(self, state: Tensor) -> np.ndarray:
        self._renderer.state = state[0].double().numpy()
        return self._renderer.render()

    def _sample_uniform(self, num_envs: int, size: int) -> Tensor:
        """Return [num_envs, size], uniform in [-1, 1)."""
        return 2 * torch.rand(num_envs, size, device=self.device) - 1


def _make_symmetric_box(*bounds: float) -> gym.spaces.Box:
    high = np.array(bounds, np.float32)
    return gym.spaces.Box(-high, high)


def _wrap_angle(angle: Tensor) -> Tensor:
    """Return the equivalent angle in [-pi, pi]."""
    return angle - math.tau * (angle / math.tau).round()


class CartPole(_ClassicTask):
    """Balance a pole on a cart (Barto et al. 1983), with Euler integration."""

    gymnasium_id, max_episode_steps, render_fps = "CartPole-v1", 500, 50
    gravity, cart_mass, pole_mass, half_length, force, time_step = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
    max_position, max_angle = 2.4, math.radians(12)
    observation_space = _make_symmetric_box(2 * max_position, math.inf, 2 * max_angle, math.inf)
    action_space = gym.spaces.Discrete(2)

    @override
    def sample_initial_state(self, num_envs: int) -> Tensor:
        return 0.05 * self._sample_uniform(num_envs, 4)

    @override
    def compute_observation(self, state: Tensor) -> Tensor:
        return state

    @override
    def compute_transition(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, velocity, angle, angular_velocity = state.unbind(1)
        sin, cos, force = angle.sin(), angle.cos(), self.force * (2 * action - 1)
        total_mass, pole_moment = self.cart_mass + self.pole_mass, self.pole_mass * self.half_length
        free_acceleration = (force + pole_moment * angular_velocity.square() * sin) / total_mass
        effective_length = self.half_length * (4 / 3 - self.pole_mass * cos.square() / total_mass)
        angular_acceleration = (self.gravity * sin - cos * free_acceleration) / effective_length
        acceleration = free_acceleration - pole_moment * angular_acceleration * cos / total_mass

        derivative = torch.stack([velocity, acceleration, angular_velocity, angular_acceleration], 1)
        state = state + self.time_step * derivative
        terminated = (state[:, 0].abs() > self.max_position) | (state[:, 2].abs() > self.max_angle)
        return state, torch.ones_like(angle), terminated


class Pendulum(_ClassicTask):
    """Swing a rod of unit mass and length upright. `g` is the gravitational acceleration."""

    gymnasium_id, max_episode_steps = "Pendulum-v1", 200
    max_speed, max_torque, time_step = 8.0, 2.0, 0.05
    observation_space = _make_symmetric_box(1, 1, max_speed)
    action_space = _make_symmetric_box(max_torque)

    def __init__(self, g: float = 10.0) -> None:
        self.g = g

    @override
    def sample_initial_state(self, num_envs: int) -> Tensor:
        angle, angular_velocity = self._sample_uniform(num_envs, 2).unbind(1)
        return torch.stack([math.pi * angle, angular_velocity], 1)

    @override
    def compute_observation(self, state: Tensor) -> Tensor:
        angle, angular_velocity = state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), angular_velocity], 1)

    @override
    def compute_transition(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        angle, angular_velocity = state.unbind(1)
        torque = action[:, 0].clamp(-self.max_torque, self.max_torque)
        cost = _wrap_angle(angle).square() + 0.1 * angular_velocity.square() + 0.001 * torque.square()
        angular_acceleration = 1.5 * self.g * angle.sin() + 3 * torque
        angular_velocity = angular_velocity + self.time_step * angular_acceleration
        angular_velocity = angular_velocity.clamp(-self.max_speed, self.max_speed)
        angle = _wrap_angle(angle + self.time_step * angular_velocity)  # float32 is more precise near 0
        return torch.stack([angle, angular_velocity], 1), -cost, torch.zeros_like(cost, dtype=torch.bool)


class Acrobot(_ClassicTask):
    """Swing the tip of two links above a line (Sutton 1996). Each link has unit length, mass and inertia."""

    gymnasium_id, max_episode_steps, render_fps = "Acrobot-v1", 500, 15
    gravity, time_step, max_speeds = 9.8, 0.2, (4 * math.pi, 9 * math.pi)
    observation_space = _make_symmetric_box(1, 1, 1, 1, *max_speeds)
    action_space = gym.spaces.Discrete(3)

    @override
    def sample_initial_state(self, num_envs: int) -> Tensor:
        return 0.1 * self._sample_uniform(num_envs, 4)

    @override
    def compute_observation(self, state: Tensor) -> Tensor:
        shoulder, elbow, *speeds = state.unbind(1)
        return torch.stack([shoulder.cos(), shoulder.sin(), elbow.cos(), elbow.sin(), *speeds], 1)

    @override
    def compute_transition(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One step of the classical Runge-Kutta method. At high speeds, float32 would lose its last three digits."""
        state, torque, step = state.double(), action - 1, self.time_step
        slope_1 = self._compute_derivative(state, torque)
        slope_2 = self._compute_derivative(state + step / 2 * slope_1, torque)
        slope_3 = self._compute_derivative(state + step / 2 * slope_2, torque)
        slope_4 = self._compute_derivative(state + step * slope_3, torque)
        shoulder, elbow, *speeds = (state + step / 6 * (slope_1 + 2 * slope_2 + 2 * slope_3 + slope_4)).unbind(1)

        speeds = [speed.clamp(-limit, limit) for speed, limit in zip(speeds, self.max_speeds, strict=True)]
        terminated = -shoulder.cos() - (shoulder + elbow).cos() > 1
        state = torch.stack([_wrap_angle(shoulder), _wrap_angle(elbow), *speeds], 1).float()
        return state, terminated.float() - 1, terminated

    def _compute_derivative(self, state: Tensor, torque: Tensor) -> Tensor:
        """Solve the equations of motion `M @ acceleration = force`. The centres of mass are halfway along the links."""
        shoulder, elbow, shoulder_speed, elbow_speed = state.unbind(1)
        sin, cos = elbow.sin(), elbow.cos()
        m_11, m_12, m_22 = 3.5 + cos, 1.25 + 0.5 * cos, 1.25
        elbow_gravity = 0.5 * self.gravity * (shoulder + elbow).sin()
        shoulder_gravity = 1.5 * self.gravity * shoulder.sin() + elbow_gravity
        shoulder_force = 0.5 * sin * elbow_speed * (elbow_speed + 2 * shoulder_speed) - shoulder_gravity
        elbow_force = torque - 0.5 * sin * shoulder_speed.square() - elbow_gravity
        determinant = m_11 * m_22 - m_12.square()
        shoulder_acceleration = (m_22 * shoulder_force - m_12 * elbow_force) / determinant
        elbow_acceleration = (m_11 * elbow_force - m_12 * shoulder_force) / determinant
        return torch.stack([shoulder_speed, elbow_speed, shoulder_acceleration, elbow_acceleration], 1)


for _task in (CartPole, Pendulum, Acrobot):
    gym.register(f"fulmen/{_task.gymnasium_id}", entry_point=_task.make_gymnasium_env)
