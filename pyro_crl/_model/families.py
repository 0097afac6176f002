"""The kinds of mechanism, by name or by a user's class."""

from typing import Literal

from .basis import Role
from .curved import Curved
from .curves import Curves
from .custom import Custom
from .graphs import MAX_FULL
from .linear import LinearGaussian
from .mechanisms import Family, Kind, Mechanism
from .own_terms import OwnTerms
from .terms import Terms

FAMILIES = ("linear", "location_scale", "flow")  # each holds those before it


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
    return LinearGaussian(n) if kind == "linear" else Curved(kind, terms_of(kind, n))


def terms_of(kind: Kind | Literal["auto"], n: int) -> Terms:
    """All that a kind may have."""
    if isinstance(kind, type):
        return OwnTerms.all(kind, n)
    if kind == "linear" or (kind == "auto" and n > MAX_FULL):
        return Curves.all(n, [])
    return Curves.all(n, [role for role in Role if role < Role.SHAPE or kind != "location_scale"])


def simplest_kind(terms: Terms) -> Kind:
    """Of those that have all these terms."""
    if not len(terms):
        return "linear"
    return "flow" if (terms.role >= Role.SHAPE).any() else "location_scale"
