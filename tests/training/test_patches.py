import numpy as np
import pytest
import torch

from densefield.training.augmentation import random_pose
from densefield.training.patches import OUTSIDE, PatchSampler, Volume


def sampler(patch_size, **options):
    defaults = {"spacing": (1.0,) * len(patch_size), "batch_size": 6, "seed": 0, "foreground_share": 0.75}
    return PatchSampler(patch_size=patch_size, **defaults | options)


def box(shape, region):
    classes = np.zeros(shape, np.uint8)
    classes[region] = 1
    return Volume.of(10 * classes[None].astype(np.float32), classes)


def test_a_batch_depends_on_the_seed_and_step_alone():
    volumes = [box((30, 30), np.s_[5:20, 8:25])]
    first = sampler((16, 16)).training_batch(volumes, 3).images
    assert torch.equal(first, sampler((16, 16)).training_batch(volumes, 3).images)
    assert not torch.equal(first, sampler((16, 16)).training_batch(volumes, 4).images)
    assert not torch.equal(first, sampler((16, 16), seed=1).training_batch(volumes, 3).images)


@pytest.mark.parametrize("share", [0, 1 / 3, 0.75])
def test_the_foreground_share_of_the_patches_hold_a_tiny_lesion(share):
    volumes, patches = [box((400, 400), np.s_[100:103, 300:303])], sampler((24, 24), foreground_share=share)
    classes = torch.cat([patches.training_batch(volumes, step).classes for step in range(20)])
    assert (classes == 1).flatten(1).any(1).float().mean() == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize(("shape", "region"), [((40, 30), np.s_[5:20, 8:28]), ((14, 30, 22), np.s_[2:9, 5:20, 8:20])])
def test_augmented_images_and_classes_stay_aligned(shape, region):
    patches = sampler(shape, mirror_axes=tuple(range(len(shape))), batch_size=40).training_batch(
        [box(shape, region)], 0
    )
    for image, classes in zip(patches.images, patches.classes, strict=True):
        disagreeing = ((image[0] > image.max() / 2) != (classes == 1)).sum()
        assert disagreeing < 0.08 * (classes == 1).sum()
    assert len({classes.numpy().tobytes() for classes in patches.classes}) > 15


def test_a_small_image_is_padded_with_voxels_marked_outside():
    (batch,) = sampler((16, 16)).validation_batches([box((10, 12), np.s_[2:5, 2:5])])
    assert (batch.classes != OUTSIDE).sum() == 120
    assert (batch.classes == 1).sum() == 9


def test_poses_are_rigid_in_physical_space_and_spare_thick_slices():
    generator = np.random.default_rng(0)
    for spacing in ((1.0, 1.5, 0.8), (7.0, 0.9, 0.9)):
        pose = next(pose for _ in range(99) if (pose := random_pose(spacing, generator)) is not None)
        physical = np.diag(spacing) @ pose @ np.diag(np.reciprocal(spacing))
        if spacing[0] == 7:
            assert physical[0].tolist() == pytest.approx([1, 0, 0])
            physical = physical[1:, 1:]
        np.testing.assert_allclose(physical @ physical.T, (physical[0] ** 2).sum() * np.eye(len(physical)), atol=1e-9)


@pytest.mark.parametrize("patch_size", [(8, 8), (4, 8, 8)])
def test_the_validation_patches_hold_every_class(patch_size):
    classes = np.zeros((8, 200, 200), np.uint8)
    classes[0, :40, :40] = 1
    plain = Volume.of(classes[None].astype(np.float32), classes.copy())
    for index in range(2, 6):
        classes[index, 35 * index, 35 * index] = index
    varied = Volume.of(classes[None].astype(np.float32), classes)

    def counts(volumes, training=()):
        batches = sampler(patch_size).validation_batches(volumes, training)
        return torch.cat([batches[index].classes for index in range(len(batches))]).ravel().bincount(minlength=6)

    assert counts([plain] * 31 + [varied])[:6].all()
    borrowed = counts([plain], [varied])
    assert borrowed[:6].all()
    assert borrowed[1] == counts([plain])[1]
