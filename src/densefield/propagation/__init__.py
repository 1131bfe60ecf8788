"""From a few strokes on one image to a full mask."""
