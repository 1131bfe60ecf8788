"""The path from a scan's voxels to its label map. Nothing here opens a file or prints.

1. `turn_for_model` gives the scan the model's axes, and `plan_tiles` refuses one that the model cannot take.
2. `ModelInput` is checked and measured once, so that every tile is judged and normalised as the whole scan would be.
3. `segment_tile` preprocesses a window, runs the network and the CRF, resamples back and picks the classes.
4. `postprocessing.py` cleans the classes up, and turns them into the user's labels.

`segment` takes a scan in memory through these steps as one tile. `prediction/tiles.py` takes a larger one through the
same steps, with storage and workers around them, and never calls `segment`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, get_args

import numpy as np
import torch
from torch import Tensor

from densefield.crf.layer import DenseCRF
from densefield.images.guards import require_memory
from densefield.images.image import Image
from densefield.images.lazy import InMemory, Voxels, Window, whole
from densefield.images.orientation import align, for_model
from densefield.images.prediction import Prediction
from densefield.images.windows import sizes_of, within
from densefield.model.config import ModelConfig
from densefield.model.postprocessing import TileResult, clear_outside_mask, keep_largest, label_image, probability_image
from densefield.model.regions import class_scores
from densefield.model.tile_plan import Regions, TilePlan
from densefield.model.windows import blended_logits
from densefield.networks.precision import has_bf16
from densefield.options.base import Precision, check_choice
from densefield.preprocessing.intensities import Clipped
from densefield.preprocessing.pipeline import Scales
from densefield.preprocessing.resampling import most_likely
from densefield.preprocessing.statistics import Scan, Survey, scan_whole
from densefield.preprocessing.summary import stated_modality

if TYPE_CHECKING:
    from densefield.model.model import Model

# A smaller scan takes a fraction of a second, and is not worth any rounding.
_MOST_FLOAT32_VOXELS = 2**18
# Resampling to more voxels than this for each of the scan's means a wrong header, and could take days.
_MOST_ENLARGEMENT = 8**3
_MOST_ALLOWED_ENLARGEMENT = 32**3  # with `allow_unusual`
_POSSIBLE = 0.001  # the probability up to which a label counts as ruled out


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """The choices of `Model.predict`, which describes them."""

    probabilities: bool = False
    crf: bool = True
    postprocess: bool = True
    mirror: bool = False
    precision: Precision | None = None
    allow_unusual: bool = False

    def check(self, config: ModelConfig) -> None:
        check_choice("precision", self.precision, (*get_args(Precision), None))
        if self.mirror:
            config.check_mirror()

    def precision_for(self, shape: Sequence[int], device: torch.device) -> Precision:
        """Return the network's precision on a scan of this shape, on the model's grid."""
        if self.precision is not None:
            return self.precision
        if math.prod(shape) > _MOST_FLOAT32_VOXELS and has_bf16(device):
            return "bf16"
        return "float32"


def segment(model: "Model", image: Image, mask: np.ndarray | None, options: PredictOptions) -> Prediction:
    """Segment an image of finite values in memory. `mask` is (*S) on its grid, and False where all is background."""
    config = model.description
    options.check(config)
    turned = turn_for_model(image, config)
    plan = plan_tiles(config, turned, has_mask=mask is not None, allow_unusual=options.allow_unusual)
    require_memory(
        [plan.model_shape[-config.network.axes :]],
        4 * len(config.channel_names) + config.bytes_to_segment,
        f"Resampled from a spacing of {turned.spacing} to the model's {config.preprocessing.spacing}, the image",
        "Check the spacing in its header, or crop it.",
    )
    turned_mask = None
    if mask is not None:
        turned_mask = _Uncopied(turn_for_model(replace(image, data=mask[None]), config).data)

    scan = ModelInput(config, plan, one_voxel_of(turned), _Uncopied(turned.data), turned_mask)
    scales = scan.measure(scan_whole, allow_unusual=options.allow_unusual)
    prepared = PreparedInput(scan, scales)

    everything = whole(turned.data.shape[1:])
    tiles = [everything]
    if len(everything) > config.network.axes:
        tiles = _slices_of(everything)  # a 2D model gains nothing from several slices at once
    result = _join_slices([segment_tile(model, prepared, tile, options) for tile in tiles])
    if options.postprocess:
        keep_largest(result, config)

    labels = align(label_image(config, turned, result.classes), like=image)
    probabilities = None
    if result.probabilities is not None:
        probabilities = align(probability_image(config, turned, result.probabilities), like=image)
    return Prediction(labels, probabilities, result.possible_voxels.tolist())


def turn_for_model(image: Image, config: ModelConfig) -> Image:
    """Turn an image as the model's training images were turned. A stack of pictures keeps the order of its slices."""
    if config.takes_as_pictures(image.data.shape[1:]):
        return _turn_pictures(image)
    return for_model(image, slices=config.preprocessing.slices)


def plan_tiles(
    config: ModelConfig, grid: Image, *, has_mask: bool, allow_unusual: bool, crfs: Sequence[DenseCRF] = ()
) -> TilePlan:
    """Plan for a turned scan, and refuse one whose header shows that the model cannot take it.

    Args:
        crfs: The layers whose halo the tiles need. A scan that is not cut needs none.
    """
    config.check_mask(is_given=has_mask)
    config.check_channels(config.preprocessing.channels_of(one_voxel_of(grid)).shape)
    config.check_voxel_size(grid.spacing)
    shape = grid.data.shape[1:]
    most_enlargement = _MOST_ALLOWED_ENLARGEMENT
    if not allow_unusual:
        if config.trained_on is not None:
            config.trained_on.check_grid(shape, grid.spacing)
        config.preprocessing.check_not_too_fine(grid.spacing)
        most_enlargement = _MOST_ENLARGEMENT
    plan = TilePlan.of(config, shape, grid.spacing, crfs)
    if plan.enlargement > most_enlargement and not config.preprocessing.resize:
        raise ValueError(
            f"Resampled from a spacing of {grid.spacing} to the model's {config.preprocessing.spacing}, the image "
            f"would have {plan.enlargement:,.0f} times its voxels. Check the spacing and its unit in its header."
        )
    return plan


def one_voxel_of(grid: Image) -> Image:
    """Return the image's header and channels with a single voxel of zeros, which is cheap to send to a worker."""
    voxel = (1,) * (grid.data.ndim - 1)
    return replace(grid, data=np.zeros((len(grid.data), *voxel), np.float32))


@dataclass(frozen=True)
class ModelInput:
    """The `Voxels` of a turned scan as float32, with the model's channels, and masked if it was trained so.

    Attributes:
        header: `one_voxel_of` the scan.
        mask: One channel, which is zero where the result is background.
    """

    config: ModelConfig
    plan: TilePlan
    header: Image
    image: Voxels
    mask: Voxels | None

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.config.channel_names), *self.image.shape[1:])

    @property
    def block(self) -> tuple[int, ...]:
        return self.image.block

    @property
    def is_pictures(self) -> bool:
        return self.config.takes_as_pictures(self.shape[1:])

    def read(self, window: Window) -> np.ndarray:
        return np.ascontiguousarray(self._read_channels(window), np.float32)

    def measure(
        self, scan: Scan, *, allow_unusual: bool, each_picture: Callable[[list[Window]], list[Scales]] | None = None
    ) -> list[Scales]:
        """Check every voxel, and return the scales of the crop or, in a stack of pictures, of each one's.

        Args:
            each_picture: Shares out `scales_of` between workers.
        """
        kinds = self.config.preprocessing.normalization
        everything = whole(self.shape[1:])
        survey = Survey(self, kinds, scan, everything)
        known = self.config.trained_on
        if known is not None and known.channels and not allow_unusual:
            known.check_intensities(survey.summaries(), stated_modality(self.header), kinds, self.config.channel_names)
        elif self.plan.crop != everything or all(isinstance(kind, Clipped) for kind in kinds):
            # Nothing else would read all the voxels now, and a fault should be found at once, wherever it lies.
            scan(self._check_window, self, everything)

        if self.is_pictures:
            pictures = _slices_of(self.plan.crop)
            if each_picture is not None:
                return each_picture(pictures)
            return [self.scales_of(scan, picture) for picture in pictures]
        if self.plan.crop == everything:
            return [survey.scales()]
        return [self.scales_of(scan, self.plan.crop)]

    def scales_of(self, scan: Scan, window: Window) -> Scales:
        return Survey(self, self.config.preprocessing.normalization, scan, window).scales()

    def _check_window(self, window: Window) -> None:
        self._read_channels(window)

    def _read_channels(self, window: Window) -> np.ndarray:
        preprocessing = self.config.preprocessing
        data = self.image.read(window)
        if preprocessing.masked and self.mask is not None:
            data = data * (self.mask.read(window) != 0)
        # The header has settled which channels are repeated or dropped. A window whose values do not allow
        # that, such as one in colour for a grey model, keeps its channels and so refuses the whole scan.
        data = preprocessing.channels_of(replace(self.header, data=data))
        self.config.check_channels(data.shape)
        return data


@dataclass(frozen=True)
class PreparedInput:
    """A scan that is normalised and resampled to the model's grid as its windows are read.

    Attributes:
        scales: What `ModelInput.measure` gave.
    """

    scan: ModelInput
    scales: Sequence[Scales]

    def read(self, window: Window) -> Tensor:
        """Return a window of the model's grid as (C, *S)."""
        plan = self.scan.plan
        prepare = self.scan.config.preprocessing.prepare
        data = self.scan.read(plan.in_scan(plan.to_model.needed_for(window)))
        if not self.scan.is_pictures:
            return torch.from_numpy(prepare(data, self.scales[0], plan.to_model, window))
        pictures = []
        for index, picture in enumerate(_slices_of(window)):
            scales = self.scales[picture[0].start]
            pictures.append(prepare(data[:, index : index + 1], scales, plan.to_model, picture))
        return torch.from_numpy(np.concatenate(pictures, axis=1))


def segment_tile(
    model: "Model", prepared: PreparedInput, tile: Window, options: PredictOptions, logits: Voxels | None = None
) -> TileResult:
    """Segment one window of a turned scan. All that is beyond the crop or outside the mask is background.

    Args:
        logits: The results of `network_logits` for the whole scan, if they are stored. Otherwise the network runs now.
    """
    scan = prepared.scan
    regions = scan.plan.regions(tile)
    mask = None
    if scan.mask is not None:
        mask = scan.mask.read(tile)[0]
    if regions is None or (mask is not None and not mask.any()):
        return _background(scan.config, tile, probabilities=options.probabilities)

    scores = _refined_scores(model, prepared, regions, options, logits)
    result = _background(scan.config, tile, probabilities=options.probabilities)
    in_crop = within(scan.plan.in_scan(regions.result), tile)

    def count_possible(index: int, score: np.ndarray) -> None:
        if mask is not None:
            score = score[mask[in_crop] != 0]
        result.possible_voxels[index] = np.count_nonzero(score > _POSSIBLE)

    def resampled() -> Iterator[np.ndarray]:
        """One class is in memory at a time."""
        for index, on_model_grid in enumerate(scores):
            score = to_scan(on_model_grid)
            count_possible(index, score)
            yield score

    def to_scan(score: np.ndarray) -> np.ndarray:
        return scan.plan.to_scan(score, regions.result)

    if scan.config.regions:
        result.classes[in_crop] = most_likely(map(to_scan, class_scores(scores, scan.config)))
        for index, row in enumerate(scan.config.membership, start=1):
            count_possible(index, to_scan(np.tensordot(row, scores, 1)))
        if result.probabilities is not None:
            result.probabilities[:, *in_crop] = [to_scan(score) for score in scores]
    elif result.probabilities is None:
        result.classes[in_crop] = most_likely(resampled())
    else:
        for index, score in enumerate(resampled()):
            result.probabilities[index][in_crop] = score
        result.classes[in_crop] = most_likely(result.probabilities[:, *in_crop])

    clear_outside_mask(result, mask)
    return result


def network_logits(model: "Model", prepared: PreparedInput, window: Window, options: PredictOptions) -> Tensor:
    """Return the `logit_channels` in a window of the model's grid."""
    logits, _ = _run_network(model, prepared, window, options)
    return logits


def _turn_pictures(stack: Image) -> Image:
    """Turn each slice as a 2D image would be turned. The result is a view, since a stack is worked slice by slice."""
    stored = stack.picture(0)
    turned = for_model(stored)
    # Column i has ±1 in the row of the turned axis that the stored axis i becomes.
    moves = np.rint(np.linalg.pinv(turned.affine[:3, :2]) @ stored.affine[:3, :2])
    data = stack.data
    for axis in (-2, -1):
        # Torch refuses negative strides, which a flipped axis of length 1 would keep even once it is contiguous.
        if moves[:, axis].sum() < 0 and data.shape[axis] > 1:
            data = np.flip(data, axis)
    if moves[0, 0] == 0:
        data = data.swapaxes(-2, -1)
    spacing = None
    if stack.spacing is not None and turned.spacing is not None:
        spacing = (stack.spacing[0], *turned.spacing)
    return replace(stack, data=data, spacing=spacing, affine=np.column_stack([stack.affine[:, 0], turned.affine]))


def _run_network(
    model: "Model", prepared: PreparedInput, window: Window, options: PredictOptions
) -> tuple[Tensor, Tensor]:
    """Return the logits and the preprocessed image in `window`."""
    plan = prepared.scan.plan
    covered = plan.under_windows(window)
    image = prepared.read(covered)
    logits = image_logits(model, image, options.precision_for(plan.model_shape, model.device), mirror=options.mirror)
    place = within(window, covered)
    return logits[:, *place], image[:, *place]


def image_logits(model: "Model", image: Tensor, precision: Precision, *, mirror: bool = False) -> Tensor:
    """Return the `logit_channels` of a preprocessed (C, *S) image, which for a 2D model may be a stack."""
    if image.ndim - 1 == model.description.network.axes:
        return blended_logits(model, image, precision, mirror=mirror)
    return _stack_slices([blended_logits(model, picture, precision, mirror=mirror) for picture in image.unbind(1)])


def _refined_scores(
    model: "Model", prepared: PreparedInput, regions: Regions, options: PredictOptions, stored_logits: Voxels | None
) -> np.ndarray:
    """Return the probabilities in `regions.scores` of the model's grid, as (classes, *S)."""
    window = regions.refined
    crf = model.description.crf
    if stored_logits is None:
        logits, image = _run_network(model, prepared, window, options)
    else:
        logits = torch.from_numpy(stored_logits.read(window))
        if options.crf and crf is not None and any(kernel.reference == "image" for kernel in crf.kernels):
            image = prepared.read(window)
        else:  # nothing looks at it, so it is not read and prepared a second time
            image = torch.zeros(()).expand(prepared.scan.shape[0], *sizes_of(window))
    origin = [side.start for side in window]
    scores = image_probabilities(model, logits, image, origin, crf=options.crf)
    return scores.numpy()[:, *within(regions.scores, window)]


@torch.no_grad()
def image_probabilities(model: "Model", logits: Tensor, image: Tensor, origin: Sequence[int], *, crf: bool) -> Tensor:
    """Return the members' mean probabilities for the result of `image_logits`, each after its CRF if that is wanted."""
    network = model.description.network
    if len(origin) > network.axes:
        slices = []
        for slice_logits, picture in zip(logits.unbind(1), image.unbind(1), strict=True):
            slices.append(image_probabilities(model, slice_logits, picture, origin[1:], crf=crf))
        return _stack_slices(slices)

    members = model.members
    total = None
    for member, channels in zip(members, logits[None].chunk(len(members), dim=1), strict=True):
        scores, *auxiliary = channels.to(model.device).split(network.num_classes, dim=1)
        if crf:
            # The CRF sees all the network's windows at once: run on each, it would draw their edges.
            scores = member.refine(scores, image[None].to(model.device), *auxiliary, origin=origin)
        probabilities = scores.softmax(1)[0]
        if total is None:
            total = probabilities
        else:
            total += probabilities
    assert total is not None
    total = total.div_(len(members)).cpu()
    if not math.isfinite(total.sum()):
        raise ValueError("the model gave NaN or infinite values. Pass --precision float32, or check its intensities.")
    return total


def _background(config: ModelConfig, tile: Window, *, probabilities: bool) -> TileResult:
    classes = np.zeros(sizes_of(tile), np.uint8)
    possible_voxels = np.zeros(1 + len(config.reported), int)
    if not probabilities:
        return TileResult(classes, None, possible_voxels)
    certain = np.zeros((len(config.label_values), *classes.shape), np.float32)
    certain[0] = 1
    return TileResult(classes, certain, possible_voxels)


def _slices_of(window: Window) -> list[Window]:
    return [(slice(index, index + 1), *window[1:]) for index in range(window[0].start, window[0].stop)]


def _stack_slices(slices: list[Tensor]) -> Tensor:
    """Stack (C, y, x) tensors into (C, z, y, x). A single one is not copied."""
    if len(slices) == 1:
        return slices[0][:, None]
    return torch.stack(slices, dim=1)


def _join_slices(results: Sequence[TileResult]) -> TileResult:
    if len(results) == 1:
        return results[0]
    classes = np.concatenate([result.classes for result in results])
    scores = [result.probabilities for result in results if result.probabilities is not None]
    possible_voxels = np.sum([result.possible_voxels for result in results], axis=0)
    if not scores:
        return TileResult(classes, None, possible_voxels)
    return TileResult(classes, np.concatenate(scores, axis=1), possible_voxels)


class _Uncopied(InMemory):
    """An array whose windows are read as views. Nothing in this module writes to what it reads."""

    def read(self, window: Window) -> np.ndarray:
        return self.data[:, *window]
