import numpy as np
import pytest
from scipy import ndimage


@pytest.fixture(scope="session")
def texture_factory():
    """A function that makes an 8-bit plane whose texture differs by direction and scale."""

    def make_texture(height, width, seed=0):
        rng = np.random.default_rng(seed)
        y, x = np.indices((height, width))
        blobs = ndimage.gaussian_filter(rng.normal(size=y.shape), (1.5, 4))
        plane = 110 + 130 * blobs + 15 * np.sin(0.5 * x + 0.3 * y) + rng.normal(0, 4, y.shape)
        return plane.clip(0, 255).astype(np.uint8)

    return make_texture


@pytest.fixture(scope="session")
def photograph_factory(texture_factory):
    """A function that makes a colour retina, `diameter` pixels across, on a black frame."""

    def make_photograph(diameter=240, seed=0):
        height, width = diameter + 40, diameter + 160
        y, x = np.indices((height, width))
        retina_mask = np.hypot(y - height / 2, x - width / 2) < diameter / 2
        planes = [
            texture_factory(height, width, seed + channel_index) * gain
            for channel_index, gain in enumerate((1.2, 0.8, 0.3))
        ]
        return (np.dstack(planes).clip(0, 255) * retina_mask[..., None]).astype(np.uint8)

    return make_photograph
