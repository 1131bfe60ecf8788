from densefield.outputs.ledger import LEDGER_FILE
from densefield.prediction.report import MEASUREMENTS_FILE, PAGE_FILE


def results_in(folder):
    """All that a command has left in its folder, hidden files too, but for the record and the measurements of it."""
    return [path for path in folder.iterdir() if path.name not in (LEDGER_FILE, MEASUREMENTS_FILE, PAGE_FILE)]
