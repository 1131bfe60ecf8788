"""A reader for each file format and, where results can be stored in it, a writer.

`images/files.py` has the table that hands each path to its format, and says how to add one. Formats share the code
in `raw` (a header with a block of voxels), `stored` and `flat` (arrays that are read in windows) and `pieces` (files
that are written in pieces).

A writer builds its header anew from the grid. The source's free text, extensions and EXIF can identify a patient, and
its intensity scaling and display range would not suit a result.
"""
