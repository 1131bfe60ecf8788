"""Inputs for the Triton back end, and comparison with its torch twin."""

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TWINS = ("triton", "torch")


def random(*shape, dtype=torch.float32):
    """Drawn on the CPU, so that a GPU gets the inputs that the interpreter did."""
    return torch.randn(shape, dtype=dtype).to(DEVICE)


def assert_equal_to_rounding(found, expected, slack=1):
    tolerance = slack * (1e-12 if expected.dtype == torch.float64 else 1e-5)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def assert_twins_agree(run, slack=1):
    """`run` takes a back end, and returns an output and its leaves. Compares that and every gradient."""
    results = [run(backend) for backend in TWINS]
    cotangent = random(*results[0][0].shape).to(results[0][0].dtype)
    found, expected = ([output, *torch.autograd.grad(output, leaves, cotangent)] for output, leaves in results)
    for pair in zip(found, expected, strict=True):
        assert pair[1].any(), "zeros would prove nothing"
        assert_equal_to_rounding(*pair, slack)
