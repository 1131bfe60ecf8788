"""The layer takes what networks really give it, and names what it cannot take."""

import pytest
import torch

from densefield import DenseCRF, Kernel

LOGITS = 2 * torch.randn(2, 3, 6, 9, 8, generator=torch.Generator().manual_seed(0))
IMAGE = torch.randint(-1024, 3000, (2, 1, 6, 9, 8), generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_float_dtype_comes_back_as_it_went_in(backend, dtype):
    logits, crf = LOGITS.to(dtype), DenseCRF(3, backend=backend)
    expected = crf(logits.float())
    refined = crf.to(dtype)(logits)
    assert refined.dtype == dtype
    torch.testing.assert_close(refined.float(), expected, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize(
    "relaid",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last_3d),
        lambda x: x.transpose(2, 4).contiguous().transpose(2, 4),
        lambda x: x.repeat_interleave(2, dim=4)[..., ::2],
    ],
)
def test_memory_layout_does_not_matter(relaid):
    crf = DenseCRF(3, reference="image", feature_sigma=500)
    assert torch.equal(crf(relaid(LOGITS), relaid(IMAGE.float())), crf(LOGITS, IMAGE))


@pytest.mark.parametrize("backend", ["exact", "torch", "numba"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_extreme_logits_stay_finite_under_autocast(backend, dtype):
    crf, logits = DenseCRF(3, backend=backend), (1e4 * LOGITS.sign()).to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype):
        refined = crf(logits)
        refined.float().mean().backward()
    assert all(tensor.isfinite().all() for tensor in (refined, logits.grad, crf.weights.grad))
    assert torch.equal(refined, crf(logits))


def test_an_unnormalised_sum_saturates_in_half_precision():
    crf = DenseCRF(2, normalize="none", position_sigma=1e3, appearance_weight=1e3)
    assert crf(torch.zeros(1, 2, 50, 50).half()).max() == torch.finfo(torch.float16).max


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(
    ("position_sigma", "feature_sigma"),
    [(1e-4, 1e-4), (1e6, 1e-4), (1e-12, 30), (1e6, 1e-12), (1e-40, 1e-40), (1e6, 1e9)],
)
def test_extreme_sigmas_on_hounsfield_units_give_the_exact_answer(backend, position_sigma, feature_sigma):
    options = {
        "position_sigma": position_sigma,
        "smoothness_sigma": position_sigma,
        "feature_sigma": feature_sigma,
    }
    image = IMAGE // 200 * 200  # so that voxels share values
    found, exact = (
        DenseCRF(3, reference="image", backend=name, **options)(LOGITS, image) for name in (backend, "exact")
    )
    torch.testing.assert_close(found, exact, rtol=0, atol=1e-4)


def test_a_single_voxel_works():
    logits = torch.tensor([0.0, 1.0]).view(1, 2, 1, 1, 1)
    torch.testing.assert_close(DenseCRF(2, iterations=1)(logits), logits + 2 * logits.softmax(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"position_sigma": 0}, "position_sigma is 0; expected a finite number above zero"),
        ({"feature_sigma": (1, -1, 1)}, "feature_sigma is"),
        ({"smoothness_sigma": float("nan")}, "smoothness_sigma is nan"),
        ({"appearance_weight": "big"}, "appearance_weight is 'big'"),
        ({"smoothness_weight": (1, 2)}, r"one for each class \(3\)"),
        ({"reference": "intensity"}, "choose one of 'posterior'"),
        ({"iterations": -1}, "iterations is -1"),
        ({"kernels": []}, "at least one"),
        ({"kernels": [Kernel()], "reference": "image"}, "kernels replaces reference"),
        ({"compatibility": "fixed"}, "choose one of 'learned', 'potts'"),
        ({"weights": (1, 2, 3)}, "choose one of 'diagonal', 'full'"),
        ({"backend": "gpu"}, "backend is 'gpu'"),
    ],
)
def test_bad_settings_are_named_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        DenseCRF(3, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": LOGITS[:, :1]}, "1 for a sigmoid network"),
        ({"logits": LOGITS[0]}, r"expects \(batch, 3, \*space\)"),
        ({"image": None}, r"crf\(logits, image=...\)"),
        ({"logits": LOGITS[..., ::2, ::2]}, "upsample=True"),
        ({"image": IMAGE.transpose(3, 4)}, r"expected \(2, channels, 6, 9, 8\)"),
        ({"spacing": (1, 1)}, r"spacing has 2 values"),
        ({"spacing": (1, 0, 1)}, "above zero"),
        ({"mask": torch.ones(6, 9, 8)}, "mask has shape"),
        ({"mask": torch.full((2, 6, 9, 8), 0.5)}, "other than 0 and 1"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        DenseCRF(3, reference="image")(**{"logits": LOGITS, "image": IMAGE} | change)
