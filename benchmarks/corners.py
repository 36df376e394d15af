"""Find slow corner cases with short runs on untuned envs, compared with Stable-Baselines3 where it has the feature."""

import argparse
import os

from corner_cases import CORNERS
from measure import time_fulmen, time_peer_workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("substrings", nargs="*", default=[""], help="select the cases whose names contain one")
    parser.add_argument("--peers", required=True, help="the Python of the environment that holds the peers")
    arguments = parser.parse_args()
    print("| corner | Fulmen | SB3 | ratio |\n|---|--:|--:|--:|")
    for name, corner in CORNERS.items():
        if any(substring in name for substring in arguments.substrings):
            rate = time_fulmen(corner.command, corner.settings.warmup_steps, WANDB_MODE="offline").steps_per_second
            cells = [name, f"{rate:,.0f}", "", ""]
            if corner.peers:
                threads = (os.cpu_count() or 1) if "512" in name or "images" in name else 1
                peer_rate = time_peer_workload(arguments.peers, "sb3", name, threads)[0]
                cells[2:] = f"{peer_rate:,.0f}", f"{rate / peer_rate:.1f}x"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
