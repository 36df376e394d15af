import sys

if not sys.flags.safe_path:  # `python -m` has put the working directory first, which may be someone else's run
    del sys.path[0]

from fulmen.cli.main import main

main()
