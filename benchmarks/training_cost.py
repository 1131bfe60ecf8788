"""What the CRF costs in training: its backward pass, and its share of a small U-Net's step.

DENSEFIELD_DATA=FOLDER python benchmarks/training_cost.py [backward | step] [--threads N] [--repeats N]
"""

import copy
from collections.abc import Callable

import torch
from printing import print_header, print_row
from solvers import as_layer
from timing import median_seconds, ms, parse_options
from workloads import Workload, load_workloads

import densefield
from densefield.cli.allocator import keep_freed_memory

PATCH = (40, 56, 44)
CLASSES = 3


def backward_cost(repeats: int) -> None:
    """With a random cotangent, which costs one filter pass more than that of a loss on the softmax."""
    print_header(
        "workload", "inference", "forward, for training", "forward and backward", "over inference", "over forward"
    )
    for workload in load_workloads():
        inference, forward, both = median_seconds(*_passes(workload), repeats=repeats)
        print_row(
            workload.name, ms(inference), ms(forward), ms(both), f"{both / inference:.2f}×", f"{both / forward:.2f}×"
        )


def _passes(workload: Workload) -> list[Callable[[], object]]:
    crf, logits, image = as_layer(workload)
    leaves, cotangent = [logits.requires_grad_(), *crf.parameters()], torch.randn_like(logits)

    def forward() -> torch.Tensor:
        return crf(logits, image)

    return [torch.no_grad()(forward), forward, lambda: torch.autograd.grad(forward(), leaves, cotangent)]


def step_cost(repeats: int) -> None:
    """Patches of the arteries CT. A trained network's posterior varies more, which makes a larger lattice."""
    torch.manual_seed(0)
    ct = load_workloads()[2]
    crops = [(slice(None), *(slice(start, start + length) for length in PATCH)) for start in (20, 44)]
    images = torch.stack([torch.from_numpy(ct.image[crop]) for crop in crops])
    images = (images - images.mean()) / images.std()
    labels = torch.stack([torch.from_numpy(ct.logits[crop]).argmax(0) for crop in crops])
    network = densefield.Network(1, CLASSES, axes=3, levels=3, filters=8)

    def stepper(model: torch.nn.Module, learning_rate: float) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(model.parameters(), learning_rate)

        def step() -> None:
            optimizer.zero_grad()
            densefield.segmentation_loss(model(images), labels).backward()
            optimizer.step()

        return step

    print_header("network", "reference", "step without the CRF", "with it", "added")
    for state, steps in (("untrained", 0), ("after 100 steps", 100)):
        train = stepper(network, 0.01)
        for _ in range(steps):
            train()
        for reference, sigma in (("posterior", 0.3), ("image", 0.5)):
            crf = densefield.DenseCRF(CLASSES, reference=reference, feature_sigma=sigma, iterations=3)
            models = (densefield.WithCRF(copy.deepcopy(network), layer) for layer in (None, crf))
            plain, refined = median_seconds(*(stepper(model, 0.0) for model in models), repeats=5 * repeats)
            print_row(state, reference, ms(plain), ms(refined), f"{refined / plain - 1:.0%}")


def main() -> None:
    # As `densefield train` does. Without it, either arm of a comparison may be the one to pay for page faults.
    keep_freed_memory()
    parts = {"backward": backward_cost, "step": step_cost}
    options = parse_options(__doc__, repeats=15, parts=parts)
    for name in [options.part] if options.part else parts:
        parts[name](options.repeats)


if __name__ == "__main__":
    main()
