"""Real networks of other libraries, with random weights: each trains a step with a CRF, and is saved and loaded."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import segmentation_models_pytorch as smp
import torch
import torchvision
import transformers
from monai.data import MetaTensor
from monai.networks import nets
from monai.transforms import Activationsd, AsDiscreted, Compose
from torch.nn.functional import cross_entropy

import densefield
from densefield import DenseCRF, WithCRF
from densefield.monai import Refine, Refined

SEGFORMER = {
    "num_labels": 3,
    "hidden_sizes": [8] * 4,
    "num_attention_heads": [1] * 4,
    "depths": [1] * 4,
    "decoder_hidden_size": 8,
}
# How to build each network, and to find the logits in its result.
NETWORKS = {
    "torchvision": (
        lambda: torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(
            weights_backbone=None, num_classes=3, aux_loss=True
        ),
        lambda result: result["out"],
    ),
    "transformers": (
        lambda: transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(**SEGFORMER)),
        lambda result: result.logits,
    ),
    "MONAI's list of heads": (lambda: nets.SegResNetDS(2, 4, 3, 3, dsdepth=2), lambda result: result[0]),
    "MONAI's stack of heads": (
        lambda: nets.DynUNet(2, 3, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[2] * 4, deep_supervision=True),
        lambda result: result[:, 0],
    ),
    "smp": (
        lambda: smp.Unet("mobilenet_v2", encoder_weights=None, classes=3, aux_params={"classes": 2}),
        lambda result: result[0],
    ),
}


@pytest.mark.parametrize("library", NETWORKS)
def test_a_network_trains_a_step_and_is_saved_and_loaded(library, tmp_path):
    build, logits_of = NETWORKS[library]
    torch.manual_seed(0)
    model, restored = (WithCRF(build(), DenseCRF(3, reference="image", upsample=True)) for _ in range(2))
    images, labels = torch.rand(2, 3, 32, 32), torch.randint(3, (2, 32, 32))
    result = model(images)
    assert type(result) is type(model.network(images))
    cross_entropy(logits_of(result), labels).backward()
    assert model.crf.weights.grad.any()
    assert next(model.network.parameters()).grad.any()
    torch.optim.SGD(model.parameters(), 0.1).step()

    torch.save(model.state_dict(), tmp_path / "model.pt")
    restored.load_state_dict(torch.load(tmp_path / "model.pt"))
    with torch.no_grad():
        expected = model.eval().refine(model.unaries(images)[0], images)
        result = restored.eval()(images)
    torch.testing.assert_close(result if isinstance(result, torch.Tensor) else logits_of(result), expected)


class Named(NamedTuple):
    features: torch.Tensor
    logits: torch.Tensor


@dataclass(frozen=True)
class Frozen:
    logits: torch.Tensor


class Returning(torch.nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.forward = wrap


@pytest.mark.parametrize(
    ("wrap", "output", "unwrap"),
    [
        (lambda x: Named(x + 1, x), None, lambda result: result.logits),
        (Frozen, None, lambda result: result.logits),
        (lambda x: {"mask": x}, None, lambda result: result["mask"]),
        (lambda x: {"edges": x + 1, "mask": x}, "mask", lambda result: result["mask"]),
        (lambda x: (x + 1, x), -1, lambda result: result[1]),
    ],
)
def test_the_logits_are_replaced_in_any_result(wrap, output, unwrap):
    crf, logits = DenseCRF(2), torch.rand(1, 2, 6, 6)
    torch.testing.assert_close(unwrap(WithCRF(Returning(wrap), crf, output=output)(logits)), crf(logits))


def test_a_result_with_no_usual_name_is_asked_about():
    with pytest.raises(TypeError, match=r"with edges, mask.*output="):
        WithCRF(Returning(lambda x: {"edges": x, "mask": x}), DenseCRF(2))(torch.rand(1, 2, 6, 6))


class SegformerWithCRF(transformers.SegformerForSemanticSegmentation):
    def __init__(self, config):
        super().__init__(config)
        self.crf = DenseCRF(config.num_labels, reference="image", upsample=True, appearance_weight=4)
        self.post_init()


class SegformerThatResets(SegformerWithCRF):
    def _init_weights(self, module):
        super()._init_weights(module)
        if isinstance(module, DenseCRF):
            module.reset_parameters()


@pytest.mark.parametrize("segformer", [SegformerWithCRF, SegformerThatResets])
def test_from_pretrained_starts_a_missing_crf_and_keeps_a_trained_one(tmp_path, segformer):
    NETWORKS["transformers"][0]().save_pretrained(tmp_path / "plain")
    model = segformer.from_pretrained(tmp_path / "plain")
    torch.testing.assert_close(model.crf.state_dict(), DenseCRF(3, appearance_weight=4).state_dict())
    with torch.no_grad():
        model.crf.weights += 1
        model.crf.compatibility += 1
    model.save_pretrained(tmp_path / "trained")
    torch.testing.assert_close(segformer.from_pretrained(tmp_path / "trained").crf.state_dict(), model.crf.state_dict())


@pytest.mark.parametrize("coarse", [(12, 12, 4), (6, 6, 4)])
def test_the_monai_transform_takes_the_spacing_of_the_image(coarse):
    torch.manual_seed(0)
    image = MetaTensor(torch.rand(1, 12, 12, 4), affine=torch.diag(torch.tensor([0.5, 0.5, 4.0, 1.0])))
    logits = torch.randn(3, *coarse)
    settings = {"smoothness_weight": 3, "smoothness_sigma": 1}
    expected = densefield.refine(logits.softmax(0), image, spacing=(0.5, 0.5, 4), **settings)
    steps = Compose([Activationsd("pred", softmax=True), Refined("pred", **settings), AsDiscreted("pred", argmax=True)])
    assert (steps({"image": image, "pred": logits})["pred"][0].numpy() == expected.argmax(0)).all()
    refined = Refine(**settings)(logits.softmax(0), image)
    torch.testing.assert_close(refined.as_tensor(), torch.from_numpy(expected))
    torch.testing.assert_close(refined.affine, image.affine)


def test_the_monai_transform_refuses_a_prediction_that_was_turned_back():
    image = MetaTensor(torch.rand(1, 8, 8, 4))
    inverted = MetaTensor(torch.rand(1, 8, 8, 4), affine=torch.diag(torch.tensor([-1.0, 1.0, 1.0, 1.0])))
    with pytest.raises(ValueError, match="before Invertd"):
        Refine()(inverted, image)
