"""The command's entry, also as `python -m densefield`, which is how torchrun starts it."""

import gc
import sys

from densefield.extras import PartialInstallError, full_install

_COLLECTIONS_BEFORE_A_FULL_ONE = 1000


def main() -> None:
    # Importing torch makes very many lasting objects, which each full collection would walk again.
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _COLLECTIONS_BEFORE_A_FULL_ONE)
    try:
        with full_install("the command"):
            from densefield import cli

            cli.main()
    except PartialInstallError as error:
        sys.exit(f"densefield: {error}")


if __name__ == "__main__":
    main()
