"""Write results safely, and show progress.

`checks` refuses before any work what would destroy a file. `locks` keeps commands apart, and `ledger` records what they
wrote. The ledger also tells `evaluate` which of the predicted scans the model had seen.
"""
