import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working folder first, where it could supply any module.
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():  # noqa: PTH109
        del sys.path[0]

    from modularl_td3.cli import main

    sys.exit(main())
