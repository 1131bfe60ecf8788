"""Measure the mean-normalised lattice filter against the exact Gaussian on whole real images.

    DENSEFIELD_DATA=FOLDER python benchmarks/filter_error.py

The exact sum runs over every voxel, but is taken at a random sample of them, since all would take days.
"""

import numpy as np
import torch
from printing import print_header, print_row
from scipy.ndimage import gaussian_filter
from workloads import load_workloads, with_posterior_reference

import densefield

SAMPLE = 2000


def exact_mean(values: torch.Tensor, features: torch.Tensor, receivers: torch.Tensor) -> torch.Tensor:
    points, values = features.T.double(), values.double()
    means = []
    for some in receivers.split(10):
        weights = torch.cdist(points, points[some]).square_().clamp_(max=200).mul_(-0.5).exp_()
        means.append(values @ weights / weights.sum(0))
    return torch.cat(means, dim=1)


def main() -> None:
    print("Relative L2 error when filtering:")
    print_header("workload", "its probabilities", "its reference map", "random blobs")
    workloads = load_workloads()
    for workload in workloads + with_posterior_reference(workloads[-1]):
        generator, shape = np.random.default_rng(0), workload.logits.shape[1:]
        blobs = np.stack([gaussian_filter(generator.standard_normal(shape, np.float32), 2) for _ in range(3)])
        fields = [
            torch.from_numpy(workload.logits).softmax(0),
            torch.from_numpy(workload.reference()),
            torch.from_numpy(2 * blobs / blobs.std()).softmax(0),
        ]
        values, features = torch.cat(fields).flatten(1), torch.from_numpy(workload.features())
        receivers = torch.from_numpy(generator.choice(values.shape[1], SAMPLE, replace=False))
        exact = exact_mean(values, features, receivers)
        error = densefield.gaussian_filter(values[None], features[None])[0][:, receivers] - exact
        sizes = [len(field) for field in fields]
        cells = [f"{e.norm() / x.norm():.1%}" for e, x in zip(error.split(sizes), exact.split(sizes), strict=True)]
        print_row(workload.name, *cells)


if __name__ == "__main__":
    main()
