"""The napari plugin: a panel over `propagate`, `fit`, `Model.predict` and `refine`, a reader, a writer and samples."""
