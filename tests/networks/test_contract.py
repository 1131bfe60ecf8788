"""One contract for every network with every CRF: shapes, gradients, and a saved model that opens the same."""

from itertools import product

import pytest
import torch

import densefield
from densefield import Kernel
from densefield.model.config import CRFConfig, ModelConfig
from densefield.model.model import build_model
from densefield.model.storage import save_model
from densefield.networks.settings import NetworkSettings
from densefield.options.network import ENCODERS
from densefield.preprocessing.intensities import Raw
from densefield.preprocessing.pipeline import Preprocessing

LEVELS = ("e1", "e2", "e3", "e4", "e5", "d1", "d2", "d3", "d4")
REFERENCES = {"posterior": "posterior", "intensity": "image", "spatial": None} | dict.fromkeys(LEVELS, "features")
SHAPES = {2: (67, 70), 3: (7, 67, 34)}
AWKWARD_SHAPES = {2: [(1, 1), (2, 3), (1, 37), (33, 5)], 3: [(1, 1, 1), (3, 2, 5), (35, 1, 1)]}
OPTIONS = [
    {"levels": 3},
    {"norm": "batch"},
    {"norm": "instance"},
    {"norm": "group"},
    {"norm": "none", "initialization": "he"},
    {"norm_after_activation": True},
    {"norm_after_activation": True, "norm": "batch", "activation": "leaky-relu"},
    {"upsampling": "transposed"},
    {"upsampling": "linear", "wide_upsampling": True},
    {"upsampling": "nearest"},
    {"normalize_logits": True, "initialization": "he"},
]


def describe(axes, crf, crf_options, options):
    # Narrow, so that the hundreds of combinations are quick. test_published.py has the real widths.
    narrow = {} if options.get("encoder", "").startswith("timm:") else {"filters": 4}
    network = NetworkSettings(
        in_channels=2, num_classes=3, axes=axes, feature_level=crf if crf in LEVELS else None, **narrow | options
    )
    kernels = (Kernel(reference=REFERENCES.get(crf), position_sigma=3.0), Kernel())
    return ModelConfig(
        channel_names=("a", "b"),
        label_values=(0, 1, 2),
        label_names=("0", "1", "2"),
        preprocessing=Preprocessing(spacing=None, unit=None, normalization=(Raw(), Raw())),
        patch_size=SHAPES[axes],
        network=network,
        crf=crf and CRFConfig(**{"kernels": kernels, "iterations": 2, "position_unit": "voxels"} | crf_options),
    )


@pytest.fixture
def contract(tmp_path):
    def check(axes, crf="posterior", crf_options=(), **options):
        description = describe(axes, crf, dict(crf_options), options)
        model = build_model(description, seed=0)
        generator = torch.Generator().manual_seed(0)
        if description.network.timm_name:
            # timm starts the last scale of a residual branch at zero, which holds the branch's gradient back.
            for parameter in model.network.encoder.parameters():
                parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)

        for shape in AWKWARD_SHAPES[axes]:
            logits = model.train()(torch.randn(1, 2, *shape, generator=generator))
            assert logits.shape == (1, 3, *shape)
            assert logits.isfinite().all()

        image = torch.randn(2, 2, *SHAPES[axes], generator=generator)
        classes = torch.randint(3, (2, *SHAPES[axes]), generator=generator)
        outputs = [output for output in model.with_auxiliary(image) if output is not None]
        assert [output.shape for output in outputs] == [(2, 3, *SHAPES[axes])] * (1 + (crf in LEVELS))
        sum(densefield.segmentation_loss(output, classes) for output in outputs).backward()
        assert not [name for name, value in model.named_parameters() if value.grad is None or not value.grad.any()]
        assert all(value.grad.isfinite().all() for value in model.parameters())

        torch.optim.SGD(model.parameters(), 1e-3).step()
        save_model(tmp_path, description, model.state_dict())
        opened = densefield.load(tmp_path)
        with torch.no_grad():
            refined = opened(image)
            assert opened.description == description
            assert torch.equal(refined, model.eval()(image))
            assert torch.equal(refined, opened.network(image)) == (crf is None)

    return check


@pytest.mark.parametrize("crf", [None, "posterior", "intensity", "spatial", "e3"])
@pytest.mark.parametrize(("encoder", "decoder", "axes"), list(product(ENCODERS, ("unet", "fcn8"), (2, 3))))
def test_every_encoder_and_decoder_with_every_kind_of_crf(contract, encoder, decoder, axes, crf):
    contract(axes, crf, encoder=encoder, decoder=decoder)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(("encoder", "axes"), [("unet", 2), ("unet", 3), ("resnet34", 2)])
def test_an_fl_crf_at_every_level(contract, encoder, axes, level):
    contract(axes, level, encoder=encoder)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("encoder", "decoder", "axes"),
    [("unet", "unet", 2), ("unet", "unet", 3), ("vgg16", "fcn8", 2), ("resnet50", "unet", 2)],
)
def test_every_option(contract, encoder, decoder, axes, options):
    contract(axes, encoder=encoder, decoder=decoder, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"levels": 1},
        {"pooling": "average"},
        {"decoder_filters": 3},
        {"filters": (3, 5, 4), "kernel_sizes": [(1, 3, 3)] * 3, "strides": [(1, 2, 2), (2, 3, 1)]},
        {"encoder": "resnet34", "levels": 2, "kernel_sizes": [(1, 3, 3)] * 3, "strides": [(1, 2, 2)] * 2},
    ],
    ids=str,
)
def test_other_layouts(contract, options):
    contract(3, **options)


@pytest.mark.parametrize(
    "crf_options",
    [
        {"compatibility": "potts", "weights": "full"},
        {"learn_sigmas": True, "reference_gradient": True},
        {
            "learn_sigmas": True,
            "kernels": (Kernel(reference="image", feature_sigma=(1, 2)), Kernel(reference="posterior")),
        },
    ],
    ids=["full Potts", "learned sigmas", "image and posterior"],
)
@pytest.mark.parametrize("axes", [2, 3])
def test_every_option_of_the_crf(contract, axes, crf_options):
    contract(axes, crf_options=crf_options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet10t", {}),
        ("resnet10t", {"decoder": "fcn8"}),
        ("resnet10t", {"levels": 3, "crf": "d2", "initialization": "he"}),
        ("test_convnext", {"crf": "e1"}),  # its first map is a quarter of the image's size
        ("test_vit", {}),  # one input size, and maps that are all alike
        ("test_mambaout", {}),  # channels last
        ("legacy_xception", {}),  # unpadded convolutions
    ],
    ids=str,
)
def test_timm_encoders(contract, name, options):
    contract(2, encoder=f"timm:{name}", **options)
