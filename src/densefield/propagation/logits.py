"""Joins appearance and connection into logits, and refines those with the CRF."""

import math

import numpy as np

from densefield.crf.fixed_logits import FixedLogitsCRF
from densefield.crf.kernel import Kernel
from densefield.engine.normalization import NormalizedFilter
from densefield.engine.threads import for_blocks
from densefield.propagation.appearance import Appearance
from densefield.propagation.balance import connection_share
from densefield.propagation.connection import path_costs
from densefield.propagation.features import Features
from densefield.propagation.strokes import Strokes

_CONNECTION_WEIGHT = 9.0
_CRF_WEIGHT = 6.0
_TEMPERATURE = 3.0  # which gave the true labels the highest likelihood
_LEAST_PROBABILITY = 1e-7
_HIGHEST_COST = 20.0  # so that with its lowest share, connection never overrules appearance
_DRAWN_LOGIT = 100.0

_CRF_ITERATIONS = 5
_POSITION_SIGMA = 3.5  # in voxels of the finest axis
_FEATURE_SIGMA = 0.6  # in standard deviations within a label's strokes
_SMALLEST_FEATURE_SIGMA = 0.03


class StrokeCRF:
    """A CRF on one image, whose unary comes from strokes. It keeps its lattice from one set of strokes to the next."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self._filters: dict[Kernel, NormalizedFilter] = {}

    def logits(self, strokes: Strokes, *, crf: bool) -> np.ndarray:
        """Return (classes, *S) logits. Without `crf`, they are the unary's."""
        logits = self._unary(strokes)
        if crf:
            solver = FixedLogitsCRF(logits, self._features.guide)
            logits = solver.solve([self._filter(solver, strokes)], [_CRF_WEIGHT], _CRF_ITERATIONS)
        logits /= _TEMPERATURE
        return logits

    def _unary(self, strokes: Strokes) -> np.ndarray:
        features = self._features
        surroundings = strokes.surroundings(features.shape, features.steps)
        model = Appearance.fit(features, strokes.sample, strokes.sample_classes, features.weights)
        model = model.with_priors(features.responses[:, surroundings.inside])
        appearance = model.probabilities(features.responses)
        logits = path_costs(features, strokes, appearance)
        share = connection_share(features, strokes, surroundings, appearance, logits)

        def combine(block: slice) -> None:
            np.minimum(logits[:, block], _HIGHEST_COST, out=logits[:, block])
            logits[:, block] *= -_CONNECTION_WEIGHT * share
            logits[:, block] += (1 - share) * np.log(appearance[:, block] + _LEAST_PROBABILITY)

        for_blocks(combine, logits.shape[1], logits.size)
        logits[:, strokes.voxels] = 0
        logits[strokes.classes, strokes.voxels] = _DRAWN_LOGIT
        return logits.reshape(-1, *features.shape)

    def _filter(self, solver: FixedLogitsCRF, strokes: Strokes) -> NormalizedFilter:
        position_sigmas = [_POSITION_SIGMA / step for step in self._features.steps]
        kernel = Kernel(reference="image", position_sigma=position_sigmas, feature_sigma=self._feature_sigma(strokes))
        blur = self._filters.get(kernel)
        if blur is None:
            self._filters = {}  # first, as two lattices might not fit in memory
            blur = solver.filter(kernel, "mean")
            self._filters = {kernel: blur}
        return blur

    def _feature_sigma(self, strokes: Strokes) -> float:
        """It is rounded to a power of two, so that a new stroke seldom needs a new lattice."""
        guide = self._features.guide
        samples = guide.reshape(len(guide), -1)[:, strokes.sample]
        variances = [samples[:, strokes.sample_classes == index].var(1).sum() for index in range(strokes.class_count)]
        sigma = max(_FEATURE_SIGMA * math.sqrt(np.mean(variances)), _SMALLEST_FEATURE_SIGMA)
        return 2.0 ** round(math.log2(sigma))
