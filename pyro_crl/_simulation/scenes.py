"""Pictures that are drawn from latents. A scene has six attributes, each from −1 to 1, and a latent sets each one."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

SIDE = 48  # pixels
ATTRIBUTES = 6
ROWS_AT_ONCE = 1000  # bounds the memory of the drawing
BALL_COLOURS = ((0.9, 0.2, 0.2), (0.2, 0.4, 1.0), (0.2, 0.8, 0.3))


def _grid() -> tuple[Tensor, Tensor]:
    """Each pixel's (SIDE, SIDE, 1) distance to the right of the centre and below it, from −1 to 1."""
    steps = (torch.arange(SIDE) + 0.5) * 2 / SIDE - 1
    return steps[None, :, None].expand(SIDE, -1, -1), steps[:, None, None].expand(-1, SIDE, -1)


def _turned(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    return x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()


def _covered(distance: Tensor) -> Tensor:
    """The share of a pixel that a shape covers, given its distance outside the shape's edge."""
    return (0.5 - distance * SIDE / 2).clamp(0, 1)


def _balls(attributes: Tensor) -> Tensor:
    """The places of a red, a blue and a green ball. A ball that no latent moves is left out."""
    (x, y), picture = _grid(), torch.tensor(0.1)
    for (right, down), colour in zip(attributes.view(3, 2, *attributes.shape[1:]), BALL_COLOURS, strict=True):
        if right.any():
            cover = _covered((x - 0.8 * right).hypot(y - 0.8 * down) - 0.2)
            picture = picture + 0.7 * cover * (torch.tensor(colour) - picture)
    return picture


def _shape(attributes: Tensor) -> Tensor:
    """An ellipse's tilt, size, colour and place, and the brightness behind it."""
    (tilt, size, colour, right, down, light), (x, y) = attributes, _grid()
    along, across = _turned(x - 0.35 * right, y - 0.35 * down, 1.2 * tilt)
    cover = _covered((along / 2).hypot(across) - 0.22 - 0.1 * size)
    paint = 0.6 + 0.35 * (1.5 * colour + torch.tensor([0.0, 2.1, 4.2])).cos()
    return cover * paint + (1 - cover) * (0.15 + 0.1 * light)


def _photograph(attributes: Tensor) -> Tensor:
    """The sample photograph of matplotlib, panned both ways, zoomed, tinted, brightened and tilted."""
    from matplotlib import cbook, image  # slow to import

    (right, down, zoom, tint, light, tilt), (x, y) = attributes, _grid()
    whole = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))) / 255
    smooth = torch.nn.functional.avg_pool2d(whole.permute(2, 0, 1), 6)
    x, y = (0.5 * (0.35 * zoom).exp() * each for each in _turned(x, y, 0.5 * tilt))
    places = torch.cat([x + 0.3 * right, y + 0.3 * down], -1)
    seen = grid_sample(smooth[None], places.view(1, -1, SIDE, 2), align_corners=False, padding_mode="border")
    gains = 0.75 + 0.15 * light + 0.2 * tint * torch.tensor([1.0, 0.0, -1.0])
    return seen[0].permute(1, 2, 0).view(-1, SIDE, SIDE, 3) * gains


SCENES: dict[str, Callable[[Tensor], Tensor]] = {"balls": _balls, "shape": _shape, "photograph": _photograph}


def render(scene: str, latents: np.ndarray, noise: float, rng: np.random.Generator) -> np.ndarray:
    """From (environments, rows, n) latents to (environments, rows, SIDE, SIDE, 3) bytes.

    ``noise`` is the standard deviation of each pixel's noise, as a share of the range from black to white.
    """
    z = torch.tensor(latents, dtype=torch.float32).flatten(0, 1)
    attributes = pad(((z - z.mean(0)) / z.std(0) / 3.5).tanh(), (0, ATTRIBUTES - z.shape[1]))
    parts = []
    for some in attributes.split(ROWS_AT_ONCE):
        picture = SCENES[scene](some.T[..., None, None, None]).numpy()
        noisy = picture + noise * rng.standard_normal(picture.shape, np.float32)
        parts.append((255 * noisy.clip(0, 1)).round().astype(np.uint8))
    return np.concatenate(parts).reshape(*latents.shape[:2], SIDE, SIDE, 3)
