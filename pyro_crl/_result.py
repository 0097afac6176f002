"""The object that ``infer`` and ``load`` return."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from ._model.mechanisms import Mechanism
from ._model.own_noise import Noise
from ._model.program import Model
from ._pictures.markup import overview
from ._posterior.posterior import BasePosterior
from ._posterior.saving import files


class Posterior(BasePosterior):
    """The latents, and the posterior over their graph and over each environment's target.

    Get one from :func:`infer` or :func:`load`. Latent i is the same variable everywhere. It has mean 0 and
    variance 1 in the observational environment, or else over all rows. It takes its name and its place from
    the first environment that targets it alone, and is signed so that this environment raises its mean.
    Under measurement noise a row's latents are estimates, given that row alone.
    """

    def report(self, path: str | os.PathLike[str], *, images: Any = None) -> None:
        """Write one self-contained HTML page: what the experiments did, the graph, the checks and the settings.

        Args:
            path: the file.
            images: the environments of a fit of images, as they were passed to ``infer``. The page then shows some of
                them along each latent. Otherwise it holds no row.
        """
        from ._pictures.report import page  # matplotlib is slow to import

        files.write_atomically(Path(path).expanduser(), page(self, images).encode())

    def _repr_html_(self) -> str:
        return overview(self)


def load(
    path: str | os.PathLike[str],
    *,
    model: type[Model] | None = None,
    mechanisms: type[Mechanism] | None = None,
    noise: Noise | None = None,
    encoder: nn.Module | None = None,
) -> Posterior:
    """Open a file written by :meth:`Posterior.save`. No code in it is run.

    Args:
        path: the file.
        model: your subclass of :class:`Model`, if the fit had one. Without it, the graphs, latents and checks still
            open, but what draws rows or gives their density raises a ``ValueError``.
        mechanisms: your class, if the fit had one. Without it, the graphs, latents and checks still open, but
            what evaluates a mechanism raises a ``ValueError``.
        noise: your law of the readings, if the fit had one. Without it, what draws readings or gives their density
            raises a ``ValueError``.
        encoder: your network, if the fit had one. It need only be built in the same way, as a copy of it gets the
            saved weights. Without it, what reads new rows raises a ``ValueError``.
    """
    return Posterior(files.read(Path(path).expanduser(), model, mechanisms, noise, encoder))
