"""A user's subclass of the model."""

import reprlib
from typing import Any, NoReturn

from .program import Model

STRUCTURE = ("shared_sites", "environment_sites", "noise_law", "noise_transforms")


def check_class(model: object) -> None:
    if not (isinstance(model, type) and issubclass(model, Model)):
        raise ValueError(
            f"model={reprlib.repr(model)} can't be used. Pass a subclass of pyro_crl.Model: the class itself."
        )
    if model.forward is not Model.forward:
        raise ValueError(
            f"{model.__name__} overrides forward, whose steps a fit takes one by one. Override prior, or some of "
            f"{', '.join(STRUCTURE)}."
        )


def changes_only_priors(model: type[Model]) -> bool:
    """Whether the information that is known in closed form still holds."""
    return all(getattr(model, name) is getattr(Model, name) for name in STRUCTURE)


def absent_model(name: str) -> type[Model]:
    """What stands for a user's class, in a file that was loaded without it."""

    class Absent(Model):
        def noise_law(self, *args: Any, **kwargs: Any) -> NoReturn:
            raise ValueError(f"This needs the class of the fit's model. Use load(path, model={name}).")

    Absent.__name__ = name
    return Absent
