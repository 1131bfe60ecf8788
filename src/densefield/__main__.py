"""`python -m densefield`, which is how torchrun starts the command."""

from densefield.cli import main

if __name__ == "__main__":
    main()
