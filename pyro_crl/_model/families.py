"""The kinds of mechanism, by name or by a user's class."""

from .custom import Custom
from .linear import LinearGaussian
from .mechanisms import Family, Kind, Mechanism
from .neural import Neural
from .noise_shapes import GaussianNoise, Noise, SplineNoise

# The simpler comes first.
NOISES: dict[Kind, type[Noise]] = {"location_scale": GaussianNoise, "flow": SplineNoise}
FAMILIES = ("linear", *NOISES)


def check_kind(kind: object, *others: str) -> None:
    if kind not in (*others, *FAMILIES) and not (isinstance(kind, type) and issubclass(kind, Mechanism)):
        raise ValueError(
            f"mechanisms={kind!r} is unknown. Pass {', '.join(map(repr, (*others, *FAMILIES)))}, or a subclass of "
            "pyro_crl.Mechanism: the class itself."
        )


def family(kind: Kind, n: int) -> Family:
    check_kind(kind)
    if isinstance(kind, type):
        return Custom(kind, n)
    return LinearGaussian(n) if kind == "linear" else Neural(kind, n, NOISES[kind]())
