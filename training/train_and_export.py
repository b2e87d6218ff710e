"""`dcn train` as a script, for `torchrun` and for schedulers that want a file to run."""

import sys

from dcn_cli.main import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
