"""One timed fit, by whichever version of the library is first on the path. It uses only what both versions offer.

python fit.py FILE reads the environments and the arguments from that file, and writes the result over them.
"""

import pickle
import sys
import time
import warnings
from pathlib import Path

import pyro_crl


def main(file: Path) -> None:
    with file.open("rb") as stream:
        envs, arguments = pickle.load(stream)
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        post = pyro_crl.infer(envs, progress=False, **arguments)
    seconds = time.perf_counter() - start
    found = {name: getattr(post, name) for name in ("latents", "map_graph", "edge_probs", "target_probs")}
    file.write_bytes(pickle.dumps((seconds, found)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
