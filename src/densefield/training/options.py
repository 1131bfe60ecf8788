"""What a user may set for training, in the groups of the command's help. Whatever is None is chosen for them."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from densefield.options.base import Augmentation, Label, Labelled, Loss, Options
from densefield.options.crf import KernelOptions, LearningOptions, Weights
from densefield.options.network import Architecture

Preset = Literal["ct-arteries", "wmh", "isles", "pets", "micro-ct"]
CRFKind = Literal["posterior", "intensity", "spatial", "none", "e1", "e2", "e3", "e4", "e5", "d1", "d2", "d3", "d4"]
CacheMode = Literal["auto", "memory", "disk", "keep"]

LABELLED_ONLY = {"crf_loss": 0.0, "thinning": 0.0, "self_training": 0.0}
"""The options with which unlabelled voxels teach nothing."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """The budget and the optimisation.

    Parameters
    ----------
    minutes
        The time budget. It is 30 if there is no limit on steps either.
    steps
        Train for this many steps. With the same seed, it gives the same model on the same CPU.
    seed
        Decides the validation cases, the starting weights and the patches.
    preset
        One of the papers' experiments. Other options override its values.
    loss
        'dice' is Posterior-CRF's, over all classes, and 'ce' is cross-entropy.
    batch_size
        Patches in a step, on each device. By default 2 in 3D and 8 in 2D.
    learning_rate
        The highest learning rate of the network.
    optimizer
        'adamw' decays the weights and the rate, and clips gradients. 'muon' also orthogonalises the convolutions'
        updates. 'adam' is the papers', and does none of that.
    deep_supervision
        Also train the U-Net decoder's next two coarser levels to segment.
    validation_share
        The share of cases kept out of training, to choose the best model.
    test_share
        The share of cases kept out of everything, on which the finished model is scored.
    folds
        Cross-validate in this many folds, which share the minutes. Their models then predict as an ensemble.
    postprocess
        Keep only a label's largest component, where that helps on whole validation scans.
    dice_tolerance
        Keep the latest model whose validation Dice is within this of the highest.
    patience
        Stop after this many epochs in a row without improvement.
    """

    minutes: float | None = None
    steps: int | None = None
    seed: int = 0
    preset: Preset | None = None
    loss: Loss = "foreground-dice+ce"
    batch_size: int | None = None
    learning_rate: float = 3e-3
    optimizer: Literal["muon", "adamw", "adam"] = "muon"
    deep_supervision: bool = True
    validation_share: float = 0.15
    test_share: float = 0.0
    folds: int | None = None
    postprocess: bool = True
    dice_tolerance: float = 0.02
    patience: int = 10

    _RANGES: ClassVar = {
        "seed": "not negative",
        "validation_share": "share",
        "test_share": "share",
        "dice_tolerance": "share",
    }


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(Architecture):
    """The network, and the weights that it starts from.

    Parameters
    ----------
    pretrained
        Start a timm encoder from its published weights, which are downloaded once.
    encoder_weights
        Start it from this file of such weights instead.
    init
        Fine-tune the model in this folder, which may have other labels or channels. The folder is only read.
    """

    pretrained: bool = False
    encoder_weights: str | None = None
    init: str | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingCRFOptions(LearningOptions, KernelOptions):
    """The CRF. Its weights and sigmas are starting values.

    Parameters
    ----------
    position_sigma
        The reach of that pull (θα), in millimetres or else voxels: one number, or one for each axis.
    feature_sigma
        Its width (θβ) in probability, normalised intensity or grey levels: one number, or one for each channel.
    iterations
        Mean-field iterations.
    crf
        What the CRF compares: the network's probabilities, the image, position alone, or a level's features (FL-CRF).
    kernel_weights
        Each kernel learns a weight for each class, or a full matrix.
    warm_up
        The share of the budget for which the network trains alone, before the CRF is attached.
    crf_learning_rate
        The highest learning rate of the CRF.
    """

    # Training moves the weights, so they need not be chosen from the data.
    appearance_weight: float = 1.0
    smoothness_weight: float = 1.0
    iterations: int = 3
    crf: CRFKind = "posterior"
    kernel_weights: Weights = "diagonal"
    warm_up: float = 0.7
    crf_learning_rate: float = 0.1

    _RANGES: ClassVar = {"warm_up": "share"}


@dataclass(frozen=True, kw_only=True)
class SparseOptions(Options):
    """What is learned from unlabelled voxels. Each is chosen from the labels, and 0 switches it off.

    Parameters
    ----------
    crf_loss
        The weight of the CRF loss, which draws boundaries to the image's edges. By default it is on for strokes.
    crf_loss_sigmas
        Its reach, in millimetres or else voxels, and its width in normalised intensity.
    thinning
        The weight of a penalty that keeps thin labels from spreading beyond their strokes. By default 1 for strokes.
    self_training
        The weight of the network's own labels for scans that have none. By default it is on if there are any.
    """

    crf_loss: float | None = None
    crf_loss_sigmas: tuple[float, ...] | None = None
    thinning: float | None = None
    self_training: float | None = None

    _RANGES: ClassVar = {"crf_loss": "not negative", "thinning": "not negative", "self_training": "not negative"}


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """From files to patches.

    Parameters
    ----------
    label_file
        Which of several label maps or CSV columns to use. A list or * names a mask for each structure.
    channels
        The names of the files or columns to use as channels, in order.
    axes
        The order of the axes of arrays that do not name theirs, such as CZYX or YXC.
    voxel_size
        The size of a voxel in millimetres, slowest axis first, for files that state none.
    subject
        What tells whose scan a case is: a CSV's column, a regular expression for the names, or 'none'.
    allow_unusual
        Train even if a scan's intensities, voxel size or field of view are far from those of the others.
    slices
        Train a 2D network on the slices of 3D images.
    ignore_label
        A value, or a colour such as '#ffffff', in the label maps that marks voxels with no known label.
    labelled
        'slices' takes slices that hold only 0 as unlabelled. 'all' accepts masks that look like strokes or slices.
    patch_size
        Voxels in a patch, slowest axis first (inferior-superior, posterior-anterior, left-right).
    spacing
        The voxel size to resample to, in millimetres, in the same order.
    resize
        The shape to resample to, whatever the spacing.
    in_voxels
        Ignore the spacing, as the papers do: resample nothing, pool every axis alike, and take sigmas in voxels.
    crop
        The height and width of the central part to keep. The rest is predicted as background.
    intensities
        Scale each image alone, or alone by its non-zero voxels; divide 8-bit values by 255; or leave them raw.
    augmentation
        'standard' changes pose and intensity. 'posterior-crf' is that paper's rotation, shift and sideways flip.
    foreground_share
        The share of the standard augmentation's patches that are placed on a foreground label.
    mirror
        Flip patches along every axis on which no label has a side. Only such a model can predict with --mirror.
    """

    label_file: str | None = None
    channels: tuple[str, ...] | None = None
    axes: str | None = None
    voxel_size: tuple[float, ...] | None = None
    subject: str | None = None
    allow_unusual: bool = False
    slices: bool = False
    ignore_label: Label | None = None
    labelled: Labelled = "auto"
    patch_size: tuple[int, ...] | None = None
    spacing: tuple[float, ...] | None = None
    resize: tuple[int, ...] | None = None
    in_voxels: bool = False
    crop: tuple[int, ...] | None = None
    intensities: Literal["per-image", "non-zero", "8-bit", "raw"] | None = None
    augmentation: Augmentation = "standard"
    foreground_share: float = 0.75
    mirror: bool = False

    _RANGES: ClassVar = {"foreground_share": "share"}
