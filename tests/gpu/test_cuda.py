"""What only a GPU can show: the default back end, autocast, compilation, races, and sizes too large to interpret."""

import pytest
import torch
from twins import DEVICE, assert_equal_to_rounding, assert_twins_agree, random

from densefield import DenseCRF, gaussian_filter
from densefield.filtering.backends import choose_backend, feature_operator, grid_operator
from densefield.filtering.points import Points

pytestmark = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


@pytest.fixture
def _large_memory():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 36 * 2**30:
        pytest.skip("needs 36 GiB of free GPU memory")


def test_triton_is_the_default():
    assert choose_backend(None, DEVICE) == "triton"
    logits = random(1, 2, 20, 30)
    assert torch.equal(DenseCRF(2).to(DEVICE)(logits), DenseCRF(2, backend="triton").to(DEVICE)(logits))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_rounds_only_the_result(dtype):
    crf, logits = DenseCRF(2).to(DEVICE), random(2, 2, 20, 30).to(dtype).requires_grad_()
    with torch.autocast(DEVICE.type, dtype):
        refined = crf(logits)
    assert torch.equal(refined, crf(logits.float()).to(dtype))
    assert torch.autograd.grad(refined.sum(), logits)[0].isfinite().all()


def test_a_compiled_layer_equals_the_eager_twin():
    logits = random(2, 2, 20, 30).requires_grad_()

    def run(backend):
        crf = DenseCRF(2, backend=backend).to(DEVICE)
        return (torch.compile(crf, fullgraph=True) if backend == "triton" else crf)(logits), [logits, *crf.parameters()]

    assert_twins_agree(run, slack=10)


def test_a_full_patch_equals_the_twin_and_repeats_to_the_bit():
    logits = random(2, 2, 16, 200, 200).requires_grad_()

    def run(backend):
        return DenseCRF(2, reference_gradient=True, backend=backend).to(DEVICE)(logits), [logits]

    assert_twins_agree(run, slack=100)
    first, second = (
        [refined, *torch.autograd.grad(refined.square().sum(), logits)] for refined, _ in map(run, [None] * 2)
    )
    assert all(map(torch.equal, first, second))


def test_many_classes_with_learned_sigmas_equal_the_twin():
    logits = (4 * random(2, 40, 12, 24, 24)).requires_grad_()

    def run(backend):
        crf = DenseCRF(40, learn_sigmas=True, reference_gradient=True, backend=backend).to(DEVICE)
        return crf(logits), [logits, crf.compatibility, crf.weights]

    assert_twins_agree(run, slack=100)


def test_millions_of_points_on_one_vertex_keep_their_mean():
    values = torch.full((1, 1, 2_000_000), 0.3, device=DEVICE)
    assert (gaussian_filter(values, torch.full_like(values, 0.4), backend="triton") - 0.3).abs().max() < 1e-6


def test_a_side_stream_gives_the_same_result():
    crf, logits = DenseCRF(2).to(DEVICE), random(1, 2, 16, 64, 64)
    expected = crf(logits)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(crf(logits), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_inputs_device():
    crf, logits = DenseCRF(2).to(DEVICE), random(1, 2, 20, 30)
    assert_equal_to_rounding(crf(logits).to("cuda:1"), crf.to("cuda:1")(logits.to("cuda:1")))


@pytest.mark.usefixtures("_large_memory")
@torch.no_grad()
def test_the_far_corner_of_a_whole_scan_equals_the_twin_on_a_tile():
    shape, tile, inner = (336, 512, 512), (..., *[slice(-64, None)] * 3), (..., *[slice(-24, None)] * 3)
    logits = torch.randn(1, 3, *shape, device=DEVICE)
    settings = {"iterations": 1, "position_sigma": 4.0, "feature_sigma": 1.0}
    whole = DenseCRF(3, reference="image", **settings).to(DEVICE)(logits, logits[:, :2].tanh())
    twin = DenseCRF(3, reference="image", backend="torch", **settings).to(DEVICE)
    part = twin(logits[tile], logits[:, :2].tanh()[tile], origin=[length - 64 for length in shape])
    assert_equal_to_rounding(whole[inner], part[inner])


@pytest.mark.usefixtures("_large_memory")
def test_a_field_may_have_more_elements_than_int32_can_count():
    shape, steps = (4096, 4096), (0.1, 0.1)
    values = torch.randn(1, 130, 4096**2, device=DEVICE)
    lattice = feature_operator(Points(values[:, :1].tanh(), shape, (0.0, 0.0), steps), None, torch.float32, "triton")
    for operator in (lattice, grid_operator(shape, steps, "triton", DEVICE)):
        assert_equal_to_rounding(operator.multiply(values)[:, -1:], operator.multiply(values[:, -1:]))
