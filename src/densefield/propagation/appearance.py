"""What each label looks like: a mixture of heavy-tailed (Student) distributions over the filter responses.

It is fitted in a millisecond, and was as accurate as a random forest on strokes. Its tails keep it unsure of voxels
that look like no stroke, which are then left to the connections.
"""

from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from densefield.engine.kernels.runtime import kernel
from densefield.engine.memory import ceil_div, scratch_for
from densefield.propagation.features import Features

_CLUSTERS = 4
_FEWEST_IN_A_CLUSTER = 4
_CLUSTERING_ROUNDS = 4
_DEGREES_OF_FREEDOM = 3.0
# Neighbouring responses say much the same, so the likelihoods are raised to this power.
_TEMPERING = 0.85
# A stroke shows little of its label's variety. So a cluster's covariance takes these shares of its label's and of
# the mean of all labels', and is widened by shares of the variance within the labels and over all strokes.
_LABEL_SHARE = 0.1
_POOLED_SHARE = 0.1
_WITHIN_WIDENING = 0.04
_TOTAL_WIDENING = 0.01
_LEAST_VARIANCE = 3e-4

_PRIOR_ROUNDS = 10
_PRIOR_TEMPERING = 0.25
_LEAST_PRIOR = 0.02

_STRIP = 512
_STRIPS_IN_JOB = 8


class Appearance(NamedTuple):
    """A cluster's density at x is its weight times (ν + F)ᵖ / (ν + |whitening · x − centre|²)ᵖ, where p is `power`."""

    classes: np.ndarray  # (clusters,), in ascending order
    whitening: np.ndarray  # (clusters, F, F), lower triangular
    centres: np.ndarray  # (clusters, F)
    weights: np.ndarray  # (clusters,)
    power: int

    @classmethod
    def fit(cls, features: Features, voxels: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> Self:
        """Fit the responses at these voxels, among which every class occurs. `weights` say how much each counts."""
        samples = features.responses[:, voxels].T
        groups = [samples[classes == index].astype(np.float64) for index in range(classes.max() + 1)]
        covariances = [_covariance(group) for group in groups]
        pooled = np.mean(covariances, axis=0)
        within = pooled.diagonal()
        total = within + np.var([group.mean(0) for group in groups], axis=0)
        widening = _WITHIN_WIDENING * within[features.finest] + _TOTAL_WIDENING * total + _LEAST_VARIANCE
        widening /= weights**2

        owners, means, spreads, shares = [], [], [], []
        for index, group in enumerate(groups):
            for cluster in _clusters(group, np.sqrt(widening)):
                own = (1 - _LABEL_SHARE) * _covariance(cluster) + _LABEL_SHARE * covariances[index]
                owners.append(index)
                means.append(cluster.mean(0))
                spreads.append((1 - _POOLED_SHARE) * own + _POOLED_SHARE * pooled + np.diag(widening))
                shares.append(len(cluster) / len(group))

        whitening = np.linalg.inv(np.linalg.cholesky(spreads))
        centres = np.einsum("kij,kj->ki", whitening, means)
        log_heights = np.log(shares) + np.log(whitening.diagonal(axis1=1, axis2=2)).sum(1)
        heights = np.exp(_TEMPERING * (log_heights - log_heights.max()))
        power = round(_TEMPERING * (_DEGREES_OF_FREEDOM + len(widening)) / 2)
        single = partial(np.ascontiguousarray, dtype=np.float32)
        return cls(np.array(owners), single(whitening), single(centres), single(heights), power)

    def with_priors(self, responses: np.ndarray) -> Self:
        """Favour the classes that are common among (F, n) responses. The lengths of the strokes say nothing of that."""
        likelihoods = self.probabilities(responses)
        priors = np.ones(len(likelihoods), np.float32)
        for _ in range(_PRIOR_ROUNDS):  # of expectation maximisation
            posterior = likelihoods * priors[:, None]
            priors = (posterior / posterior.sum(0)).mean(1) + _LEAST_PRIOR
        return self._replace(weights=self.weights * priors[self.classes] ** _PRIOR_TEMPERING)

    def probabilities(self, responses: np.ndarray) -> np.ndarray:
        """Each class's probability at (F, N) responses, as (classes, N)."""
        responses = np.ascontiguousarray(responses)
        result = np.empty((self.classes[-1] + 1, responses.shape[1]), np.float32)
        jobs = ceil_div(responses.shape[1], _STRIP * _STRIPS_IN_JOB)
        scratch = scratch_for(jobs, 2 * _STRIP, np.float32)
        _classify(jobs, responses, self, np.float32(_DEGREES_OF_FREEDOM), scratch, result, max_threads=len(scratch))
        return result


def _covariance(samples: np.ndarray) -> np.ndarray:
    centred = samples - samples.mean(0)
    return centred.T @ centred / len(samples)


def _clusters(samples: np.ndarray, units: np.ndarray) -> list[np.ndarray]:
    """Divide one label's samples by k-means, which starts from equal parts along their main direction."""
    count = min(_CLUSTERS, max(len(samples) // _FEWEST_IN_A_CLUSTER, 1))
    points = (samples - samples.mean(0)) / units
    _, directions = np.linalg.eigh(points.T @ points)
    ranks = np.argsort(np.argsort(points @ directions[:, -1]))
    members = ranks * count // len(samples)
    for _ in range(_CLUSTERING_ROUNDS):
        belongs = members == np.unique(members)[:, None]
        means = belongs @ points / belongs.sum(1, keepdims=True)
        members = np.argmin((means**2).sum(1) - 2 * points @ means.T, axis=1)
    return [samples[members == cluster] for cluster in np.unique(members)]


@kernel
def _classify(job: int, thread: int, responses: Any, model: Any, freedom: Any, scratch: Any, result: Any) -> None:
    response_count, points = responses.shape
    typical = freedom + np.float32(response_count)
    first = job * _STRIP * _STRIPS_IN_JOB
    for start in range(first, min(first + _STRIP * _STRIPS_IN_JOB, points), _STRIP):
        stop = min(start + _STRIP, points)
        length = stop - start
        term = scratch[thread, :length]
        total = scratch[thread, _STRIP : _STRIP + length]
        for index in range(len(result)):
            result[index, start:stop] = 1e-30  # so that a voxel like no stroke has equal probabilities

        for cluster in range(len(model.classes)):
            total[:] = freedom
            for row in range(response_count):
                term[:] = -model.centres[cluster, row]
                for column in range(row + 1):
                    factor = model.whitening[cluster, row, column]
                    response = responses[column, start:stop]
                    for i in range(length):
                        term[i] += factor * response[i]
                for i in range(length):
                    total[i] += term[i] * term[i]
            for i in range(length):
                total[i] = typical / total[i]
            term[:] = model.weights[cluster]
            for _ in range(model.power):
                for i in range(length):
                    term[i] *= total[i]
            density = result[model.classes[cluster], start:stop]
            for i in range(length):
                density[i] += term[i]

        total[:] = 0
        for index in range(len(result)):
            density = result[index, start:stop]
            for i in range(length):
                total[i] += density[i]
        for index in range(len(result)):
            density = result[index, start:stop]
            for i in range(length):
                density[i] /= total[i]
