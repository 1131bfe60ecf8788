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
        How long to train, in minutes, which includes reading the data. By default 30, unless you give --steps.
    steps
        Train for this many steps, of one batch each. The same seed then gives the same model on the same CPU.
    seed
        The random seed, which decides the validation cases, the starting weights and the patches.
    preset
        Take the settings of one of the papers' experiments. Your other options override them.
    loss
        What training minimises. 'ce' is cross-entropy, and 'dice' is the Dice loss over all classes.
        'foreground-dice' leaves the background out of that.
    batch_size
        Patches in a step, on each device. By default 2 in 3D and 8 in 2D.
    learning_rate
        The highest learning rate of the network.
    optimizer
        'adamw' is AdamW with a falling learning rate. 'muon' uses Muon for the convolutions, which learns faster.
        'adam' is plain Adam at a fixed rate, as in the papers.
    deep_supervision
        Also apply the loss to the U-Net decoder's next two coarser levels.
    validation_share
        The share of the cases, from 0 to 1, that is kept out of training to choose the best model.
        It gives at most 32 volumes or 64 2D images. A data set's own validation cases take their place.
    test_share
        The share of the cases, from 0 to 1, that is set aside to score the finished model.
    folds
        Cross-validate in this many folds, which share --minutes. Their models then predict as an ensemble.
        By default one model is trained.
    postprocess
        Let the model keep only a label's largest connected component, where that helps on the validation scans.
    dice_tolerance
        Keep the latest model whose validation Dice is within this of the highest. 0 keeps the highest.
    patience
        Stop after this many epochs in a row without improvement. An epoch is about a twentieth of the run.
    """

    minutes: float | None = None
    steps: int | None = None
    seed: int = 0
    preset: Preset | None = None
    loss: Loss = "foreground-dice+ce"
    batch_size: int | None = None
    learning_rate: float = 3e-3
    # Muon reaches a higher Dice than AdamW in the same time.
    optimizer: Literal["muon", "adamw", "adam"] = "muon"
    # It gains a little in the same time, though the evidence is thin.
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
        Start a timm encoder from this file of weights, with no download.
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
        How far voxels that look alike pull on each other (θα), in millimetres, or voxels if no size is known.
        Give one number, or one for each axis. By default the thinnest label's radius, from 2 to 8 voxels.
    feature_sigma
        How different two voxels may look and still pull on each other (θβ): one number, or one for each channel.
        By default 0.3 in probability, 0.5 in normalised intensity, or 30 in grey levels or raw values.
    iterations
        How many times the CRF updates the labels (mean-field iterations).
    crf
        The CRF compares voxels by the network's probabilities (posterior), the image (intensity) or position (spatial).
        e1 to e5 and d1 to d4 compare them by the features of that encoder or decoder level (FL-CRF).
    kernel_weights
        What each of the CRF's kernels learns: a weight for each class (diagonal) or for each pair of them (full).
    warm_up
        The share of the time or steps, from 0 to 1, for which the network trains alone before the CRF joins it.
    crf_learning_rate
        The highest learning rate of the CRF.
    smoothness_sigma
        How far neighbours pull, whatever they look like (θγ), in millimetres, or voxels if no size is known.
        Give one number, or one for each axis. By default a quarter of the default --position-sigma.
    """

    # Training moves the weights, so they need not be chosen from the data.
    appearance_weight: float = 1.0
    smoothness_weight: float = 1.0
    iterations: int = 3
    crf: CRFKind = "posterior"
    kernel_weights: Weights = "diagonal"
    # Steps without the CRF are cheaper, so in the same time a warm-up gives a better model than joint training does.
    warm_up: float = 0.7
    # The CRF has few steps in which to move its weights, and at a lower rate it can end behind the plain CNN. The
    # evidence for this value is thin: on small lesions a lower one does at least as well.
    crf_learning_rate: float = 0.1

    _RANGES: ClassVar = {"warm_up": "share"}


@dataclass(frozen=True, kw_only=True)
class SparseOptions(Options):
    """What is learned from unlabelled voxels. Each is chosen from the labels, and 0 switches it off.

    Parameters
    ----------
    crf_loss
        The weight of the CRF loss, which draws boundaries to the image's edges. 0 switches it off.
        By default up to 5 for strokes, the more the fewer voxels they cover, and otherwise 0.
    thinning
        The weight of a penalty that keeps thin labels from spreading beyond their strokes.
        By default 1 for strokes, and otherwise 0.
    self_training
        The weight of the labels that the network itself gives to scans that have none. 0 switches it off.
        By default 1, or 0.5 if the other scans have strokes.
    """

    crf_loss: float | None = None
    thinning: float | None = None
    self_training: float | None = None

    _RANGES: ClassVar = {"crf_loss": "not negative", "thinning": "not negative", "self_training": "not negative"}


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """From files to patches.

    Parameters
    ----------
    label_file
        The name of the label map, or its CSV column, if a case has several.
        For a mask for each structure, give a list or a pattern, such as liver,spleen or 'rib_*'.
    channels
        The names of the files or CSV columns to use as channels, in order. By default they are found for you.
    axes
        The order of the axes in files that do not state it, such as CZYX or YXC, where C is the channels.
    voxel_size
        The size of a voxel in millimetres, slowest axis first (z y x), for files that state none.
    subject
        How to tell whose scan a case is, so that no subject is in two splits.
        Give a CSV's column, a regular expression for the names, or 'none'. By default the table and names are searched.
    allow_unusual
        Train even if a scan's intensities, voxel size or field of view are far from those of the others.
    slices
        Train a 2D network on the slices of 3D images.
    ignore_label
        The value, or a colour such as '#ffffff', that marks unlabelled voxels in the label maps.
        By default any that the data set declares.
    labelled
        Which voxels the masks label. 'slices' takes slices that hold only 0 as unlabelled.
        'all' says that the masks are complete, even if they look like strokes or a few slices, which 'auto' refuses.
    patch_size
        The size of a training patch in voxels, slowest axis first. By default as large as the time allows.
        For a scan with an orientation, the order is inferior-superior, posterior-anterior, left-right.
    spacing
        The voxel size to resample to, in millimetres, ordered as --patch-size is. By default the median.
    resize
        Resample every image to this shape in voxels, such as 256 256, whatever its voxel size.
    in_voxels
        Ignore voxel sizes, as the papers do: resample nothing, pool every axis alike, and take sigmas in voxels.
    crop
        Keep only a central part of this height and width, in voxels. The rest is predicted as background.
    intensities
        How to scale intensities. By default it is chosen for each channel.
        'per-image' gives each image zero mean and unit variance, and 'non-zero' does so by its non-zero voxels.
        '8-bit' divides by 255, and 'raw' leaves the values as they are.
    augmentation
        How patches are varied. 'standard' rotates, zooms and changes intensities.
        'posterior-crf' rotates, shifts and flips sideways, as that paper does.
    foreground_share
        The share of the patches, from 0 to 1, that is placed on a foreground label, with the standard augmentation.
    mirror
        Flip patches at random, except along an axis on which a label keeps to one side, as a left kidney does.
        Only such a model can predict with --mirror.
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
    # Flips lower the Dice of short runs, even where no label has a side.
    mirror: bool = False

    _RANGES: ClassVar = {"foreground_share": "share"}
