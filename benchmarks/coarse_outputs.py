"""Make the outputs of coarse networks, for `refine_coarse.py`.

DENSEFIELD_DATA=FOLDER python benchmarks/coarse_outputs.py WORK

Each WORK/validation/NAME and WORK/test/NAME gets a .npz for each case, with its coarse logits, its image, its labels
and its spacing. The pets' probes download their encoders, and tell the pet from the background. The trimaps' border,
in which the true outline lies, is neither learned nor scored. Only the ResNet's probes have validation cases.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from real_data import data_folder
from torch import Tensor
from torch.nn.functional import cross_entropy, interpolate

import densefield
from densefield.datasets.cases import Case
from densefield.datasets.layouts import open_dataset
from densefield.datasets.loading import load_case

VALIDATION_PHOTOS = 200
UNLABELLED = 255
FROM_TRIMAP = np.uint8([0, 1, 0, UNLABELLED])
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
DINO_SIDE = 126  # nine patches
STRIDE = 4  # of the 3D networks


def resnet_features() -> Callable[[Tensor], Tensor]:
    import timm

    encoder = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=[3]).eval()
    return lambda photos: encoder(photos)[0]


def dino_features() -> Callable[[Tensor], Tensor]:
    from transformers import AutoModel

    encoder = AutoModel.from_pretrained("facebook/dinov2-small").eval()

    def features(photos: Tensor) -> Tensor:
        patches = encoder(interpolate(photos, DINO_SIDE, mode="bilinear")).last_hidden_state[:, 1:]
        return patches.mT.unflatten(2, (9, 9))

    return features


def save(folder: Path, name: str, logits: Tensor, image: np.ndarray, labels: np.ndarray, spacing: Sequence) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / name, logits=logits.detach().numpy(), image=image, labels=labels, spacing=spacing)


def probe_pets(data: Path, work: Path, steps_by_name: dict[str, int], encode: Callable[[Tensor], Tensor]) -> None:
    """Fit linear probes on frozen features."""
    dataset = open_dataset(data / "pets")
    order = np.random.default_rng(0).permutation(len(dataset.cases))
    cases = [*(dataset.cases[index] for index in order), *dataset.test_cases]
    loaded = [load_case(case) for case in cases]
    photos = np.stack([np.broadcast_to(case.image.data, (3, 128, 128)) for case in loaded]).astype(np.uint8)
    labels = np.stack([FROM_TRIMAP[case.labels.data[0]] for case in loaded])
    with torch.no_grad():
        batches = torch.from_numpy(photos).split(32)
        features = torch.cat([encode((batch / 255 - IMAGENET[0]) / IMAGENET[1]) for batch in batches])

    for name, steps in steps_by_name.items():
        probe = fit_probe(features[VALIDATION_PHOTOS : len(order)], labels[VALIDATION_PHOTOS : len(order)], steps)
        parts = {"test": range(len(order), len(cases))}
        if name.startswith("resnet"):
            parts["validation"] = range(VALIDATION_PHOTOS)
        for part, indices in parts.items():
            for index in indices:
                save(
                    work / part / name, cases[index].name, probe(features[index]), photos[index], labels[index], (1, 1)
                )


def fit_probe(features: Tensor, labels: np.ndarray, steps: int) -> torch.nn.Module:
    torch.manual_seed(0)
    probe = torch.nn.Conv2d(features.shape[1], 2, 1)
    optimizer = torch.optim.Adam(probe.parameters(), 3e-3)
    for _ in range(steps):
        batch = torch.randint(len(features), (32,))
        logits = interpolate(probe(features[batch]), (128, 128), mode="bilinear")
        optimizer.zero_grad()
        cross_entropy(logits, torch.from_numpy(labels)[batch].long(), ignore_index=UNLABELLED).backward()
        optimizer.step()
    return probe


def shrunk(data: np.ndarray, shape: Sequence[int]) -> Tensor:
    return interpolate(torch.from_numpy(data).float()[None], tuple(shape), mode="area")[0]


def coarse_pair(case: Case) -> tuple[np.ndarray, np.ndarray, tuple[float, ...], Tensor, Tensor]:
    """A case's image, labels and spacing, and the first two at a quarter of the resolution but for thick slices."""
    loaded = load_case(case).for_model()
    image, labels, spacing = loaded.image.data, loaded.labels.data[0], loaded.image.spacing
    strides = [STRIDE if step < 2 * min(spacing) else 1 for step in spacing]
    shape = [round(size / stride) for size, stride in zip(labels.shape, strides, strict=True)]
    one_hot = np.stack([labels == label for label in range(labels.max() + 1)])
    return image, labels, spacing, shrunk(image, shape), shrunk(one_hot, shape).argmax(0)


def train_volumes(data: Path, work: Path, name: str) -> None:
    """Train a U-Net with no CRF on shrunk scans."""
    dataset = open_dataset(data / name)
    pairs = [coarse_pair(case)[3:] for case in dataset.cases]
    model = densefield.fit(pairs, crf="none", steps=600, filters=8, allow_unusual=True, postprocess=False)
    for case in dataset.test_cases:
        image, labels, spacing, coarse, _ = coarse_pair(case)
        probabilities = model.predict(coarse.numpy(), probabilities=True, allow_unusual=True).probabilities.data
        save(
            work / "test" / name,
            case.name,
            torch.from_numpy(probabilities).clamp(min=1e-7).log(),
            image,
            labels,
            spacing,
        )


def main() -> None:
    data, work = data_folder("pets/, hippocampus/ and heart/"), Path(sys.argv[1])
    probe_pets(data, work, {"resnet18": 600, "resnet18-brief": 12}, resnet_features())
    probe_pets(data, work, {"dinov2": 600}, dino_features())
    for name in ("hippocampus", "heart"):
        train_volumes(data, work, name)


if __name__ == "__main__":
    main()
