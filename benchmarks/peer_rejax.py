"""Run one tensor workload on rejax, in the peers' environment. The last line printed is its steady rate.

Usage: peer_rejax.py DEVICE WORKLOAD SECONDS. The process's CPU affinity sets XLA's thread count.
"""

import sys
import time
from typing import Any

import jax
import rejax
from tensor_workloads import CLIP_RANGE, ENTROPY_COEF, MINIBATCH_COUNT, TENSOR_WORKLOADS, TensorWorkload

_ROLLOUTS_PER_CALL = 20


def measure_steady_rate(workload: TensorWorkload, seconds: float) -> float:
    """Time the loop of `rejax.PPO.train` without its evaluations."""
    algorithm = rejax.PPO.create(
        env=workload.env.removeprefix("fulmen/"),
        num_envs=workload.num_envs,
        num_steps=workload.rollout_length,
        num_epochs=workload.epochs,
        num_minibatches=MINIBATCH_COUNT,
        clip_eps=CLIP_RANGE,
        ent_coef=ENTROPY_COEF,
        max_grad_norm=0.5,
        agent_kwargs={"hidden_layer_sizes": workload.hidden_sizes, "activation": workload.activation},
    )

    @jax.jit
    def run_iterations(state: Any) -> Any:
        return jax.lax.fori_loop(0, _ROLLOUTS_PER_CALL, lambda _, state: algorithm.train_iteration(state), state)

    state = algorithm.init_state(jax.random.PRNGKey(0))
    for _ in range(2):  # the second call compiles again if the first has changed a weak type
        state = jax.block_until_ready(run_iterations(state))
    start_time, call_count = time.perf_counter(), 0
    while (elapsed_seconds := time.perf_counter() - start_time) < seconds:
        state = jax.block_until_ready(run_iterations(state))
        call_count += 1
    return call_count * _ROLLOUTS_PER_CALL * workload.rollout_size / elapsed_seconds


if __name__ == "__main__":
    device, name, seconds = sys.argv[1:]
    jax.config.update("jax_platforms", "cuda" if device == "gpu" else "cpu")
    print(measure_steady_rate(TENSOR_WORKLOADS[device][name], float(seconds)))
