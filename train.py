"""Train an agent: `python train.py algo=ppo env=Acrobot-v1`. `--help` lists the choices."""

import sys

from fulmen.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    main()
