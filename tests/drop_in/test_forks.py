import os
import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing, numpy as np, torch

def refine(seed):
    import densefield
    from densefield.pydensecrf import densecrf, utils

    probabilities = np.random.default_rng(seed).dirichlet([1, 1], (200, 240)).transpose(2, 0, 1)
    if seed % 2:
        return densefield.refine(probabilities)[1].mean()
    crf = densecrf.DenseCRF2D(240, 200, 2)
    crf.setUnaryEnergy(utils.unary_from_softmax(probabilities))
    crf.addPairwiseGaussian(3, 3)
    Q, *spare = crf.startInference()
    crf.stepInference(Q, *spare)
    return crf.klDivergence(Q) + crf.inference(2).mean()

def in_forks():
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        return pool.map_async(refine, range(2), 1).get(240)

torch.set_num_threads(2)
torch.rand(2**20).sum()
before_import = in_forks()
expected = [refine(0), refine(1)]
np.testing.assert_allclose([before_import, in_forks()], [expected] * 2, rtol=1e-4)
assert torch.get_num_threads() == 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not fork")
def test_a_pool_of_forks_does_not_wait_for_the_parents_threads():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, env=os.environ | {"OMP_NUM_THREADS": "2"})
