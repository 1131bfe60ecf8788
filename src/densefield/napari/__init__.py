"""The napari plugin: a panel over `propagate`, `fit`, `Model.predict` and `refine`, a reader, a writer and samples.

`layers` alone turns layers into `Image`s. A `Drawing` is one image with its strokes and its mask. Each box of the panel
hands its work to `Jobs`, which runs it on a thread and brings the result or the error back to the window.
"""
