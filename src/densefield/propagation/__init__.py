"""From a few strokes on one image to a full mask.

1. `features` measures the image, once. `strokes` finds and samples the drawn voxels, on each call.
2. `appearance` learns what each label looks like.
3. `connection` finds the cost of reaching each voxel from each label's strokes.
4. `balance` decides how much each of those two counts. One balance serves all the labels.
5. `logits` joins them, and runs a CRF with one appearance kernel.

Every scale of intensity comes from the image or the strokes, and lengths are in voxels of the finest axis, so there is
nothing to set. The constants were chosen on development sets and generated scenes: judge a change to one with
benchmarks/propagation_accuracy.py.

Two steps are left out on purpose. A cost on the distance from all strokes would stop a label from running on into
what is joined to it and looks alike, but it cuts vessels short. Learning appearance again from the first mask
strengthens that mask's errors.
"""
