"""Measure the speed-up from a second CPU rank, and the peak memory of a short and a long run."""

from measure import time_fulmen

CASES = {
    "PPO, 1 ms of computing a step": "env=slow_envs:Computing-v0 total_steps=12000",
    "PPO, CartPole": "algo.batch_size=256 algo.epochs=4 total_steps=600000",
    "A2C, CartPole": "algo=a2c total_steps=400000",
}


def main() -> None:
    print("| steps per second | one rank | two ranks | gain |\n|---|--:|--:|--:|")
    for name, overrides in CASES.items():
        one_rank, two_ranks = (time_fulmen(f"{overrides} trainer.devices={count}").steps_per_second for count in (1, 2))
        print(f"| {name} | {one_rank:,.0f} | {two_ranks:,.0f} | {two_ranks / one_rank:.2f}x |", flush=True)

    overrides = (
        "preset=auto eval.episodes=10 model.normalize_obs=true algo.normalize_rewards=true compile=true total_steps="
    )
    _, short_run_megabytes, long_run_megabytes = (
        time_fulmen(f"{overrides}{steps}").peak_megabytes for steps in (1000, 100_000, 1_000_000)
    )
    print(f"\nPeak memory of the default run over 100k steps: {short_run_megabytes:,.0f} MB.")
    print(f"Over 1M steps: {long_run_megabytes:,.0f} MB.")


if __name__ == "__main__":
    main()
