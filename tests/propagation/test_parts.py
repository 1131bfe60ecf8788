import numpy as np
import pytest
from scipy import sparse, stats
from scipy.sparse.csgraph import dijkstra
from stroked_scenes import material, noisy

from densefield.propagation import appearance, connection
from densefield.propagation.features import Features
from densefield.propagation.strokes import Strokes


def cheapest_paths(features, sources, price, resistance, scale):
    """Dijkstra's algorithm on the graph of face neighbours."""
    indices = np.arange(len(scale)).reshape(features.shape)
    graph = sparse.lil_array((len(scale), len(scale)))
    for axis, step in enumerate(features.steps):
        earlier = np.delete(indices, -1, axis).ravel()
        later = np.delete(indices, 0, axis).ravel()
        contrast = price * features.contrast[axis].ravel()[later]
        for start, end in ((earlier, later), (later, earlier)):
            graph[start, end] = scale[end] * (contrast + step * resistance[end])
    return dijkstra(graph.tocsr(), indices=sources, min_only=True)


@pytest.mark.parametrize(("shape", "spacing"), [((12, 15), (1, 1.5)), ((5, 6, 7), (3, 1, 2))])
def test_the_sweeps_converge_to_the_cheapest_paths(shape, spacing, monkeypatch):
    monkeypatch.setattr(connection, "_ROUNDS", 8)
    random = np.random.default_rng(0)
    features = Features(random.random((2, *shape)), spacing)
    scribbles = np.zeros(shape, int)
    scribbles.flat[random.permutation(scribbles.size)[:9]] = [1, 2, 3] * 3
    strokes = Strokes.find(scribbles, 0)
    likeness = random.dirichlet([1, 1, 1], scribbles.size).T.astype(np.float32, order="C")

    usual_contrast = features.contrast[np.argmin(spacing)][scribbles > 0].mean()
    price = connection._CONTRAST_COST / (usual_contrast + connection._LEAST_CONTRAST)
    ones = np.ones(scribbles.size)
    sources = [np.flatnonzero(scribbles == value) for value in (1, 2, 3)]
    distances = [cheapest_paths(features, voxels, price, ones, ones) for voxels in sources]
    expected = []
    for index, voxels in enumerate(sources):
        scale = 1 / (np.delete(distances, index, 0).min(0) + connection._WALL_DISTANCE)
        resistance = 1 + connection._UNLIKENESS_COST * (1 - likeness[index])
        expected.append(cheapest_paths(features, voxels, price, resistance, scale))
    costs = connection.path_costs(features, strokes, likeness)
    np.testing.assert_allclose(costs, expected - np.min(expected, axis=0), atol=1e-3)


def test_the_kernel_gives_the_posterior_of_a_student_mixture():
    image, scribbles, _ = material()
    features = Features(np.concatenate([image, noisy(image, seed=3)]), None)
    strokes = Strokes.find(scribbles, 0)
    model = appearance.Appearance.fit(features, strokes.sample, strokes.sample_classes, features.weights)
    count = len(features.responses)
    # A power of (ν + F) / 2 is a Student density, and any other is that density raised to a power.
    tempering = 2 * model.power / (appearance._DEGREES_OF_FREEDOM + count)
    student = stats.multivariate_t(np.zeros(count), df=appearance._DEGREES_OF_FREEDOM)
    densities = np.zeros((2, image.size))
    for owner, whitening, centre, weight in zip(*model[:4], strict=True):
        densities[owner] += weight * student.pdf((whitening @ features.responses).T - centre) ** tempering
    np.testing.assert_allclose(model.probabilities(features.responses), densities / densities.sum(0), atol=1e-4)
