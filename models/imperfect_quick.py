"""The draws of ``imperfect`` that have no edge, at the least effort."""

from functools import partial

from .imperfect import NO_FALSE_LINK, has_edge, run
from .imperfect import STUDY as DEFAULT
from .study import Study

DRAWS = [draw for draw in DEFAULT.draws if not has_edge(draw)]
STUDY = Study(partial(run, effort="quick"), DRAWS, [NO_FALSE_LINK], slow=True)
