"""The networks that take a row to its features, and the features to a code."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

SIDE = 32  # pixels: the library's network reads every image at this size
WIDTH = 16  # its channels of each kind; a budget
HIDDEN = 32  # units between the features and the code; a budget
# The variance of the training noise in any one direction, as a share of the variance of a row's values in all.
NOISE_SHARE = 0.006
CLIP = 50.0  # standard deviations of a pixel, so that one hot pixel does not outweigh its image
FEATURE_CLIP = 6.0  # likewise of a feature, which may have been 0 in nearly all training rows


def jittered(x: Tensor) -> Tensor:
    """Standardised rows with uniform noise, whose scale differs from row to row.

    An environment's label says little about a row, so a network that is trained on labels alone also fits details
    that do not generalise. Noise drowns those, and leaves the directions in which the rows vary most.
    """
    variance = NOISE_SHARE * x[0].numel()
    widths = 6 * variance**0.5 * torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device)
    return torch.rand_like(x).sub_(0.5).mul_(widths).add_(x)


class ImageNetwork(nn.Module):
    """The library's own network, from (rows, channels, SIDE, SIDE) images to features.

    Two convolutions give maps of local patterns. Half of the maps say where their pattern is and how it is spread:
    the mean and the covariance of a spatial softmax. The other half say how much of it
    there is, on average and as a quadratic trend across the image.
    """

    centre: Tensor
    scale: Tensor
    powers: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(channels, SIDE, SIDE))
        self.register_buffer("scale", torch.ones(channels, 1, 1))
        self.maps = nn.Sequential(
            nn.Conv2d(channels, WIDTH, 4, 2, 1), nn.SiLU(), nn.Conv2d(WIDTH, 2 * WIDTH, 3, 1, 1)
        )
        y, x = torch.cartesian_prod(*[torch.linspace(-1, 1, SIDE // 2)] * 2).T
        self.register_buffer("powers", torch.stack([y, x, y * y, x * x, y * x, torch.ones_like(x)], 1))

    @torch.no_grad()
    def adapt(self, images: Tensor) -> None:
        """Standardise each channel on these images, by medians, so that a few wild images do no harm."""
        self.centre.copy_(images.median(0).values)
        spreads = (images - self.centre).double().square().mean((2, 3)).sqrt()
        usual = spreads.median(0).values
        usual = usual.where(usual > 0, spreads.mean(0))  # most images may be blank
        self.scale.copy_(usual.where(usual > 0, 1)[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        x = ((images - self.centre) / self.scale).clamp_(-CLIP, CLIP)
        x = x.contiguous(memory_format=torch.channels_last)
        where, what = self.maps(jittered(x) if self.training else x).flatten(2).chunk(2, 1)
        y, x, yy, xx, yx, _ = (where.softmax(-1) @ self.powers).unbind(-1)
        trends = silu(what) @ (self.powers - self.powers.mean(0) * (self.powers.std(0) > 0)) / what.shape[-1]
        return torch.cat([y, x, yy - y * y, xx - x * x, yx - y * x, trends.flatten(1)], 1)


class CodeMap(nn.Module):
    """From (rows, features) to (rows, n) codes: a linear map, beside a small perceptron.

    It first gives ``room`` standardised values, which ``projection`` takes to the n that are kept. It
    ``jitters`` the features of a user's network, which must get its rows as they are.
    """

    projection: Tensor

    def __init__(self, features: int, room: int, n: int, jitters: bool = False) -> None:
        super().__init__()
        self.jitters = jitters
        self.standardise = nn.BatchNorm1d(features, eps=1e-12, affine=False)
        self.hidden = nn.Linear(features, HIDDEN)
        self.output = nn.Sequential(
            nn.Linear(features + HIDDEN, room, bias=False), nn.BatchNorm1d(room, affine=False)
        )
        self.register_buffer("projection", torch.eye(room, n))

    def forward(self, features: Tensor) -> Tensor:
        x = self.standardise(features).clamp(-FEATURE_CLIP, FEATURE_CLIP)
        x = jittered(x) if self.training and self.jitters else x
        return self.output(torch.cat([x, silu(self.hidden(x))], 1)) @ self.projection
