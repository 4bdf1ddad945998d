"""`modularl-td3 bench`, writing beside the other benchmarks. `--help` lists its flags."""

import sys

from benchmarks import RESULTS
from modularl_td3.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "--out", str(RESULTS), *sys.argv[1:]]))
