"""How options are declared, checked and read from files. Nothing here imports torch, so `--help` is quick."""
