"""A reader for each file format and, where results can be stored in it, a writer.

`images/files.py` has the table that hands each path to its format, and says how to add one. Formats share the code
in `raw` (a header with a block of voxels), `stored` and `flat` (arrays that are read in windows) and `pieces` (files
that are written in pieces).
"""
