name: densefield
display_name: densefield
categories: [Annotation, Segmentation, IO]
contributions:
  commands:
    - id: densefield.panel
      title: Segment from strokes
      python_name: densefield.napari.panel:Panel
    - id: densefield.read
      title: Open an image or a label map with its geometry
      python_name: densefield.napari.files:get_reader
    - id: densefield.write_labels
      title: Save a label map with its geometry
      python_name: densefield.napari.files:write_labels
    - id: densefield.cells
      title: Generate a picture of cells
      python_name: densefield.napari.samples:cells
    - id: densefield.other_cells
      title: Generate another picture of cells
      python_name: densefield.napari.samples:other_cells
    - id: densefield.cells_3d
      title: Generate a volume of cells
      python_name: densefield.napari.samples:cells_3d
  widgets:
    - command: densefield.panel
      display_name: Segment from strokes
  readers:
    - command: densefield.read
      accepts_directories: true
      filename_patterns: [
        "*.nii", "*.nii.gz", "*.hdr", "*.img", "*.hdr.gz", "*.img.gz", "*.seg.nrrd", "*.nrrd", "*.nhdr", "*.mha",
        "*.mhd", "*.dcm", "*.dicom", "*.ima", "*.ome.tif", "*.ome.tiff", "*.ome.btf", "*.tif", "*.tiff", "*.btf",
        "*.png", "*.jpg", "*.jpeg", "*.gif", "*.bmp",
        "*.h5", "*.hdf5", "*.mrc", "*.map", "*.rec", "*.mrc.gz", "*.map.gz", "*.npy",
        "*.ome.zarr", "*.zarr"
      ]
  writers:
    - command: densefield.write_labels
      display_name: label map with its geometry
      layer_types: [labels]
      filename_extensions: [
        ".nii.gz", ".nii", ".hdr", ".img", ".hdr.gz", ".img.gz", ".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd",
        ".ome.tif", ".ome.tiff", ".ome.btf", ".tif", ".tiff", ".btf", ".png", ".h5", ".hdf5", ".mrc", ".map", ".rec",
        ".mrc.gz", ".map.gz", ".npy", ".ome.zarr", ".zarr"
      ]
  sample_data:
    - command: densefield.cells
      key: cells
      display_name: Cells
    - command: densefield.other_cells
      key: other_cells
      display_name: Other cells, to apply a model to
    - command: densefield.cells_3d
      key: cells_3d
      display_name: Cells in 3D
