"""The model's continuous parameters as one shared vector, and one vector for each environment."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.distributions import MixtureSameFamily, Transform, biject_to
from torch.nn.functional import pad

from .._model.scale_mixtures import ScaleMixture, entries_of
from .._model.sites import Sites
from .traces import Site, in_plate

# The sites of the edges, which a graph turns on or off. ``coefficients`` ends with the intercepts.
WEIGHTS, CURVES = "coefficients", "curves"
# A latent has no units of its own, so each usual residual is given a precision of 1 and an intercept of 0. The
# coefficients' drift adds to those, and so needs no scores of its own.
GIVEN = ("graph", "target", "precision", "weight_drift", "curve_drift")


@dataclass(frozen=True)
class Space:
    """The sites that the rows' density reads are *free*, and are moved to the real line.

    The shared vector ends with the *coefficients*, whose priors are mixtures of normals: the n² weights, those of any
    other such site, and the terms'.

    Attributes:
        shared, own: the place of each free site in the shared vector, or in that of an environment.
        shapes: of each free site's event.
        mixtures: the names of the coefficients' sites.
        scales: the names of the continuous sites that only set the priors of others.
        levels: the number of values of each discrete site that does so.
        plated: the names of all sites in the environments' plate.
    """

    shared: dict[str, slice]
    own: dict[str, slice]
    shapes: dict[str, torch.Size]
    transforms: dict[str, Transform]
    mixtures: list[str]
    scales: list[str]
    levels: dict[str, int]
    plated: set[str]

    @classmethod
    def of(cls, sites: dict[str, Site], read: set[str]) -> Self:
        """From the sites above the rows, and the names of those that the rows read."""
        sites = {name: site for name, site in sites.items() if not site["is_observed"]}
        plated = {name for name, site in sites.items() if in_plate(site, "environments")}
        laws = {name: entries_of(site["fn"]) for name, site in sites.items() if name not in GIVEN}
        levels = {
            name: len(law.enumerate_support()) for name, law in laws.items() if law.has_enumerate_support
        }
        continuous = [name for name in laws if name not in levels]
        shapes = {
            name: sites[name]["value"].shape[2 * (name in plated) :] for name in continuous if name in read
        }
        shapes |= {WEIGHTS: shapes[WEIGHTS][:1] * 2, CURVES: sites[CURVES]["value"].shape}
        shared = [name for name in shapes if name not in (*plated, WEIGHTS, CURVES)]
        further = [name for name in shared if isinstance(laws[name], ScaleMixture | MixtureSameFamily)]
        mixtures = [WEIGHTS, *further, CURVES]

        def places(names: list[str]) -> dict[str, slice]:
            ends = [sum(shapes[name].numel() for name in names[:k]) for k in range(len(names) + 1)]
            return {name: slice(*ends[k : k + 2]) for k, name in enumerate(names)}

        return cls(
            places([name for name in shared if name not in further] + mixtures),
            places([name for name in shapes if name in plated]),
            shapes,
            {name: biject_to(laws[name].support) for name in continuous},
            mixtures,
            [name for name in continuous if name not in read],
            levels,
            plated,
        )

    @property
    def coefficients(self) -> int:
        """How many of the shared parameters are coefficients."""
        return self.shared[CURVES].stop - self.shared[WEIGHTS].start

    def flat(self, values: Sites) -> tuple[Tensor, Tensor]:
        """The (G,) shared parameters and the (E, L) others, in float64."""
        return self.joined({name: self.transforms[name].inv(values[name].double()) for name in self.shapes})

    def values(self, shared: Tensor, own: Tensor) -> Sites:
        """The inverse of :meth:`flat`. Any leading dimensions are kept."""
        return {name: self.transforms[name](part) for name, part in self.parts(shared, own).items()}

    def joined(self, parts: Sites) -> tuple[Tensor, Tensor]:
        """Any numbers that have the shapes of the free sites, in the order of the parameters."""
        parts = parts | {WEIGHTS: parts[WEIGHTS][:, :-1]}
        shared = torch.cat([parts[name].flatten() for name in self.shared])
        return shared, torch.cat([parts[name].flatten(1) for name in self.own], 1)

    def parts(self, shared: Tensor, own: Tensor) -> Sites:
        """The inverse of :meth:`joined`."""
        parts = {}
        for flat, places in (shared, self.shared), (own[..., None, :], self.own):
            split = flat.split([place.stop - place.start for place in places.values()], -1)
            for name, part in zip(places, split, strict=True):
                parts[name] = part.reshape(part.shape[:-1] + self.shapes[name])
        return parts | {WEIGHTS: pad(parts[WEIGHTS], (0, 1))}

    def of_environments(self, values: Sites, environments: Tensor) -> Sites:
        """The values that the model takes with the rows of these environments, which may repeat."""
        own = {name: values[name][environments] for name in self.plated & values.keys()}
        return values | own | {"environments": environments}


def weights_of(values: Sites) -> Tensor:
    """(..., n, n), with a row for each effect."""
    return values[WEIGHTS][..., :-1]
