"""The layer with coarse logits, several masks, and all that torch's own layers take."""

import subprocess
import sys

import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from torch.nn.functional import cross_entropy, interpolate

from densefield import CRFLoss, DenseCRF


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_gradients(crf, logits, run):
    logits = logits.clone().requires_grad_()
    result = run(logits)
    return result, torch.autograd.grad(result, [logits, *crf.parameters()], random(*result.shape, seed=5).to(result))


@pytest.mark.parametrize(("coarse", "fine"), [((4, 5), (16, 19)), ((3, 4, 4), (3, 8, 12)), ((6,), (24,))])
@pytest.mark.parametrize("reference", ["image", "posterior"])
def test_coarse_logits_are_upsampled_and_get_a_gradient(coarse, fine, reference):
    crf, plain = DenseCRF(3, reference=reference, upsample=True), DenseCRF(3, reference=reference)
    logits, image = random(2, 3, *coarse), random(2, 1, *fine)
    mode = ("linear", "bilinear", "trilinear")[len(fine) - 1]
    found = with_gradients(crf, logits, lambda values: crf(values, image))
    expected = with_gradients(plain, logits, lambda values: plain(interpolate(values, fine, mode=mode), image))
    torch.testing.assert_close(found, expected)


def test_upsampling_needs_an_image_that_is_no_coarser():
    crf = DenseCRF(2, upsample=True)
    with pytest.raises(ValueError, match="takes its size from the image"):
        crf(random(1, 2, 4, 4))
    with pytest.raises(ValueError, match="no logits finer"):
        crf(random(1, 2, 8, 8), random(1, 1, 4, 16))


@pytest.mark.parametrize("masks", [2, 16, 19])
@pytest.mark.parametrize(
    "options",
    [
        {"reference": "image"},
        {"reference": "image", "normalize": "symmetric", "weights": "full"},
        {"reference": "image", "backend": "torch"},
        {"reference": "image", "learn_sigmas": True},
        {"reference": "posterior"},
        {"reference": None, "normalize": "none", "smoothness_weight": 0.2},
    ],
    ids=str,
)
def test_masks_together_equal_masks_alone(masks, options):
    together, alone = DenseCRF(masks, multilabel=True, **options), DenseCRF(1, **options)
    with torch.no_grad():
        alone.weights += 0.05 * random(*alone.weights.shape)
        alone.compatibility += 0.1 * random(2, 2)
    together.load_state_dict(alone.state_dict())
    logits, image, mask = 2 * random(2, masks, 9, 13), 0.3 * random(2, 2, 9, 13), random(2, 9, 13) > -1
    found, found_gradients = with_gradients(together, logits, lambda values: together(values, image, mask=mask))
    expected, gradients = with_gradients(
        alone, logits, lambda values: torch.cat([alone(one, image, mask=mask) for one in values.split(1, 1)], 1)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    # That in learned sigmas is taken on a sample, which differs with the batch.
    torch.testing.assert_close(found_gradients[:3], gradients[:3], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("masks", [0, 1, 5])
def test_a_layer_of_one_mask_takes_any_number(masks):
    crf = DenseCRF(1, reference="image", multilabel=True, upsample=True)
    assert crf(random(1, masks, 4, 4), random(1, 3, 8, 8)).shape == (1, masks, 8, 8)


def test_masks_compile_as_one_graph():
    crf = DenseCRF(3, reference="image", multilabel=True, upsample=True)
    compiled = torch.compile(crf, fullgraph=True, backend="aot_eager")
    logits, image, spacing = random(2, 3, 4, 4), random(2, 1, 8, 8), torch.tensor([[1.0, 2.0], [3.0, 1.0]])
    found, expected = (
        with_gradients(crf, logits, lambda x, run=run: run(x, image, spacing=spacing)) for run in (compiled, crf)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("ruled_out", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_minus_infinity_rules_a_class_out(backend, ruled_out, dtype):
    crf = DenseCRF(3, backend=backend)
    logits = random(1, 3, 8, 8).to(dtype)
    logits[:, ruled_out, :4] = -torch.inf
    result = crf(logits.requires_grad_())
    assert torch.equal(result == -torch.inf, logits == -torch.inf)
    torch.testing.assert_close(result.softmax(1), crf(logits.clamp(min=-100)).softmax(1))
    cross_entropy(result, torch.ones(1, 8, 8, dtype=torch.long)).backward()
    assert all(tensor.grad.isfinite().all() for tensor in (logits, crf.weights, crf.compatibility))


@pytest.mark.parametrize("options", [{"upsample": True}, {"multilabel": True, "upsample": True, "reference": "image"}])
def test_a_class_stays_ruled_out_through_upsampling(options):
    logits = random(1, 3, 4, 4)
    logits[:, 1, :2] = -torch.inf
    result = DenseCRF(3, **options)(logits, random(1, 1, 8, 8))
    assert (result[:, 1, :4] == -torch.inf).all()
    assert result.isfinite().sum() == 3 * 64 - 32


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", ["logits", "image"])
@pytest.mark.parametrize("classes", [1, 3])
def test_a_fault_passes_through_to_its_own_voxel(fault, place, classes):
    inputs = {"logits": random(2, classes, 8, 8), "image": random(2, 1, 8, 8)}
    inputs[place][1, 0, 2, 3] = fault
    is_faulty = ~DenseCRF(classes, reference="image")(**inputs).isfinite().all(1)
    assert is_faulty.nonzero().tolist() == [[1, 2, 3]]
    assert not CRFLoss(position_sigma=1, feature_sigma=1)(**inputs).isfinite()


def test_a_scaler_skips_the_step_in_which_half_precision_overflows():
    network, crf = torch.nn.Conv2d(1, 3, 1), DenseCRF(3)
    optimizer = torch.optim.SGD([*network.parameters(), *crf.parameters()], 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for brightness, scale in ((1e7, 2.0), (1.0, 2.0)):
        before = crf.weights.detach().clone()
        optimizer.zero_grad()
        logits = network(brightness * random(1, 1, 8, 8)).half()
        scaler.scale(cross_entropy(crf(logits).float(), torch.ones(1, 8, 8, dtype=torch.long))).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == scale
        assert torch.equal(crf.weights, before) == (brightness > 1)


def test_an_empty_batch_gives_an_empty_result_and_gradients_of_zero():
    crf = DenseCRF(3, reference="image", learn_sigmas=True)
    logits, image = random(0, 3, 8, 8).requires_grad_(), random(0, 1, 8, 8)
    result = crf(logits, image)
    assert result.shape == logits.shape
    (result.sum() + CRFLoss(position_sigma=1, feature_sigma=1)(logits, image)).backward()
    assert not any(parameter.grad.any() for parameter in crf.parameters())


@pytest.mark.parametrize("options", [{}, {"weights": "full", "compatibility": "potts", "learn_sigmas": True}])
def test_a_layer_from_the_meta_device_gets_its_starting_values(options):
    with torch.device("meta"):
        crf = DenseCRF(3, appearance_weight=(1, 2, 3), **options)
    crf.to_empty(device="cpu").reset_parameters()
    torch.testing.assert_close(crf.state_dict(), DenseCRF(3, appearance_weight=(1, 2, 3), **options).state_dict())


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_each_item_may_have_its_own_spacing_as_monai_gives_it(batch):
    spacings = torch.tensor([[1.0, 2.0, 3.0], [4.0, 1.0, 0.5], [2.0, 2.0, 1.0]])[:batch]
    crf, logits = DenseCRF(2), random(batch, 2, 5, 6, 7)
    expected = torch.cat([crf(item[None], spacing=own) for item, own in zip(logits, spacings, strict=True)])
    affines = [torch.diag(torch.tensor([*own, 1])) for own in spacings]
    collated = list_data_collate(
        [MetaTensor(item, affine=affine) for item, affine in zip(logits, affines, strict=True)]
    )
    header = torch.nn.functional.pad(spacings, (1, 4), value=0)
    for spacing in (spacings, spacings.tolist(), spacings.numpy(), collated.pixdim, header):
        torch.testing.assert_close(crf(logits, spacing=spacing), expected)
    torch.testing.assert_close(crf(collated, spacing=collated.pixdim).as_tensor(), expected)


@pytest.mark.parametrize("imports", ["densefield, torch", "torch.export, torch._export.serde.serialize, densefield"])
def test_an_exported_program_loads_once_densefield_is_imported(tmp_path, imports):
    crf, logits = DenseCRF(2, backend="torch"), random(1, 2, 6, 6)
    torch.export.save(torch.export.export(crf, (logits,)), tmp_path / "crf.pt2")
    program = f"import {imports}; print(torch.export.load('crf.pt2').module()(torch.zeros(1, 2, 6, 6)).shape)"
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "[1, 2, 6, 6]" in result.stdout


def test_an_export_may_have_any_batch_size():
    crf = DenseCRF(2)
    program = torch.export.export(crf, (torch.randn(2, 2, 6, 6),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    logits = torch.randn(3, 2, 6, 6)
    torch.testing.assert_close(program.module()(logits), crf(logits))


def test_the_meta_device_gives_shapes_and_initialisation_can_be_skipped():
    assert DenseCRF(3, device="meta")(torch.empty(2, 3, 8, 8, device="meta")).shape == (2, 3, 8, 8)
    crf = torch.nn.utils.skip_init(DenseCRF, 3, dtype=torch.float64)
    crf.reset_parameters()
    torch.testing.assert_close(crf.state_dict(), DenseCRF(3).double().state_dict())


def test_an_empty_batch_may_have_a_mask():
    assert DenseCRF(2)(torch.zeros(0, 2, 5, 6), mask=torch.ones(0, 5, 6, dtype=torch.bool)).shape == (0, 2, 5, 6)


def test_a_spacing_that_may_have_been_collated_by_axis_is_questioned():
    with pytest.warns(UserWarning, match="torch.stack"):
        DenseCRF(2)(torch.randn(2, 2, 9, 9), spacing=torch.utils.data.default_collate([(3.0, 1.0)] * 2))


def test_a_ruled_out_part_of_one_coarse_mask_does_not_depend_on_the_others():
    logits, image = torch.randn(1, 2, 4, 4), torch.rand(1, 1, 16, 16)
    logits[0, 0, :2] = -torch.inf
    logits[0, 1] = -30
    crf = DenseCRF(1, reference="image", upsample=True, multilabel=True)
    torch.testing.assert_close(crf(logits, image)[:, :1], crf(logits[:, :1], image), atol=1e-4, rtol=0)
