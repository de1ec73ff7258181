"""A stand-in for an image tokenizer such as a VQ-VAE, for unidisc.yaml."""

import numpy as np
from PIL import Image


def encode(image: Image.Image) -> np.ndarray:
    """Sixteen codes from 0 to 63: the colour of each cell of a grid, in two bits a channel."""
    return np.asarray(image.resize((4, 4))) // 64 @ np.array([16, 4, 1])
