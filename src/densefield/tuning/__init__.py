"""`tune`: search for the CRF that best refines a model's outputs.

`cases` reads the labelled cases, and `splits` holds some out. `space` draws the trials, which `search` has `workers`
score, and `state` stores them for resuming. `verdict`, `explanation` and `report` say what was found.
"""
