"""How the parts of the model declare their Pyro sites, and the values that a fit gives them."""

from collections.abc import Callable

import pyro
import pyro.distributions as dist
from torch import Tensor, nn
from torch.distributions import Distribution

Sites = dict[str, Tensor]  # the value of each site, by its name
PriorHook = Callable[[str, Distribution], Distribution]  # as ``Model.prior``


def sample(prior: PriorHook, name: str, default: Distribution, event_dim: int = 0) -> Tensor:
    """Declare a site. Its entries follow ``default``, unless a subclass of the model gives them another prior."""
    law = prior(name, default)
    law = law if law is default else law.expand(default.batch_shape)
    return pyro.sample(name, dist.Independent(law, event_dim))


class FittedValues(nn.Module):
    """The values at which a fitted model observes some of its sites. They move with the module.

    The values of the sites in the environments' plate, whose names are in ``own``, have the shape (E, 1, ...).
    """

    def __init__(self, shared: Sites | None = None, own: Sites | None = None) -> None:
        super().__init__()
        values = (shared or {}) | (own or {})
        self.names, self.own = list(values), set(own or ())
        for place, value in enumerate(values.values()):  # a site's name need not be a valid attribute
            self.register_buffer(str(place), value.detach().clone(), persistent=False)

    def all(self) -> Sites:
        return {name: self.get_buffer(str(place)) for place, name in enumerate(self.names)}

    def of(self, environments: Tensor) -> Sites:
        """The values of these environments' own sites."""
        return {name: value[environments] for name, value in self.all().items() if name in self.own}
