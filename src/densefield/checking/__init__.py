"""`check`: find what is wrong with a data set. Training makes the same checks first.

`listing` judges the files' names. `findings.examine` then reduces each case to a `Fingerprint`, with one in memory at a
time, and `images`, `labels`, `unpainted`, `unusual` and `splits` judge those. No check can see a mask that is mirrored
under a correct header, which is why `report` draws the cases.
"""
