"""The papers' experiments, as options of `train`.

These are the papers' values, and not recommendations: a θβ of 4.83 on probabilities makes a kernel nearly a spatial
blur, and a θγ of 0.11 voxel is the identity. A preset sets no budget.
"""

from typing import Any

from densefield.training.options import LABELLED_ONLY
from densefield.training.tuned import carries_feature_sigma

# Neither paper does these.
_PLAIN = {"deep_supervision": False, "postprocess": False, "dice_tolerance": 0.0} | LABELLED_ONLY

# Chen et al.'s Posterior-CRF. The normalisation, pooling, upsampling and learning rate are from the authors' code, as
# the text gives none. Where the two disagree, on the activation, the width and the CRF's update, this follows the text.
_CHEN = _PLAIN | {
    "levels": 5,
    "filters": 32,
    "norm": "group",
    "activation": "relu",
    "pooling": "average",
    "wide_upsampling": True,
    "crf": "posterior",
    "warm_up": 0.0,
    "loss": "dice",
    "optimizer": "adam",
    "learning_rate": 2e-4,
    "crf_learning_rate": 2e-4,
    "batch_size": 1,
    "in_voxels": True,
    "augmentation": "posterior-crf",
}
# The paper takes z-scores inside a brain mask, for which the non-zero voxels stand.
_CHEN_MRI = _CHEN | {"crop": (200, 200), "patch_size": (16, 200, 200), "intensities": "non-zero"}

# Avaylon et al.'s U-Net with a CRF-RNN layer. The widths, the image size and the CRF's values are from the authors'
# code. The paper states no batch size and offers two kinds of upsampling, so those are our choices.
_AVAYLON = _PLAIN | {
    "levels": 5,
    "filters": 64,
    "norm": "batch",
    "activation": "relu",
    "wide_upsampling": True,
    "normalize_logits": True,
    "initialization": "he",
    "crf": "intensity",
    "compatibility": "potts",
    "kernel_weights": "full",
    "warm_up": 0.0,
    "loss": "ce",
    "optimizer": "adam",
    "learning_rate": 1e-3,
    "crf_learning_rate": 1e-3,
    "batch_size": 1,
    "in_voxels": True,
    "patch_size": (256, 256),
    "intensities": "8-bit",
    "augmentation": "none",
}

KERNEL_OPTIONS = ("appearance_weight", "position_sigma", "feature_sigma", "smoothness_weight", "smoothness_sigma")


def _crf(*values: float, iterations: int) -> dict[str, Any]:
    """ω1, θα, θβ, ω2 and θγ, in the order of the papers' tables."""
    return dict(zip(KERNEL_OPTIONS, values, strict=True)) | {"iterations": iterations}


PRESETS: dict[str, dict[str, Any]] = {
    "ct-arteries": _CHEN
    | {"crop": (256, 256), "patch_size": (16, 256, 256), "intensities": "raw"}
    | _crf(6.39, 4.09, 1.10, 3.40, 4.83, iterations=3),
    "wmh": _CHEN_MRI | _crf(3.85, 4.46, 4.83, 1.41, 0.11, iterations=1),
    "isles": _CHEN_MRI | _crf(9.75, 8.74, 7.05, 2.34, 1.35, iterations=2),
    "pets": _AVAYLON | {"resize": (256, 256)} | _crf(1, 160, 3, 1, 3, iterations=10),
    # The paper does not say how it brought its larger slices to the network's size. Patches keep the voxel size.
    "micro-ct": _AVAYLON | {"slices": True} | _crf(1, 160, 3, 1, 3, iterations=10),
}


def is_posterior_crf_preset(name: str | None) -> bool:
    """Whether this is one of the Posterior-CRF paper's experiments."""
    return name is not None and PRESETS[name]["crf"] == "posterior"


def preset_options(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """The preset's values, less those that have no meaning beside what the user has `given`."""
    preset = PRESETS[name]
    dropped: list[str] = []
    if given.get("encoder", "unet") != "unet":
        dropped += ["filters", "levels", "pooling"]
    if given.get("filters") and len(given["filters"]) > 1:
        dropped.append("levels")
    if given.get("kernels"):
        dropped += KERNEL_OPTIONS
    if given.get("spacing"):
        dropped += ["in_voxels", "resize"]
    if given.get("spacing") or given.get("in_voxels") is False:
        dropped += ["position_sigma", "smoothness_sigma"]  # they are in voxels

    # The first paper gives the image's θβ to probabilities too. The second's is in grey levels alone.
    to_image = given.get("crf", preset["crf"]) == "intensity"
    has_other_intensities = given.get("intensities", preset["intensities"]) != preset["intensities"]
    if to_image and has_other_intensities:
        dropped.append("feature_sigma")
    if not to_image and preset["crf"] == "intensity":
        dropped.append("feature_sigma")

    tuned = given.get("tuned")
    if tuned:
        dropped += [sigma for sigma in ("position_sigma", "smoothness_sigma") if getattr(tuned, sigma)]
        if carries_feature_sigma(tuned, to_image=to_image, as_in_paper=is_posterior_crf_preset(name)):
            dropped.append("feature_sigma")

    options = {key: value for key, value in preset.items() if key not in dropped}
    if "resize" in options and given.get("resize"):
        options["patch_size"] = given["resize"]
    return options
