"""Image files and their geometry.

An `Image` is `(C, z, y, x)` or `(C, y, x)`, with an affine to RAS+. `files` reads and writes one through its module in
`formats`, and `lazy` opens one to be read in windows. `labels` turns any kind of label map into integers.
`orientation` matches the files of a case by their headers, and `turned_masks` by their edges where headers cannot.

A file whose meaning is in doubt is refused: a mirrored scan or a wrong voxel size would give results that look right.
"""
