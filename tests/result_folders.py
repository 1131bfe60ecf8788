from densefield.outputs.ledger import LEDGER_FILE


def results_in(folder):
    """All that a command has left in its folder, hidden files too, but for the record of it."""
    return [path for path in folder.iterdir() if path.name != LEDGER_FILE]
