import numpy as np
import pytest
import torch

from fundusflow.models.devices import open_compute


@pytest.fixture(params=["cpu", "cuda"])
def device_context(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return open_compute(request.param, "mixed")


@pytest.fixture
def stripe_dataset():
    """The pixels and labels of noisy images whose class is the width of their stripes."""
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 2
    pattern = 120 * (np.indices((64, 64))[0] // (3 + 9 * labels[:, None, None]) % 2)
    return (pattern[..., None] + rng.integers(0, 100, (60, 64, 64, 3))).astype(np.uint8), labels
