import sys

from modularl_td3.cli import main

if __name__ == "__main__":
    sys.exit(main())
