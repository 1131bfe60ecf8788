"""The command's entry, also as `python -m densefield`, which is how torchrun starts it."""

import sys

from densefield.extras import PartialInstallError, full_install


def main() -> None:
    try:
        with full_install("the command"):
            from densefield import cli

            cli.main()
    except PartialInstallError as error:
        sys.exit(f"densefield: {error}")


if __name__ == "__main__":
    main()
