"""Fits of images, from arrays and from files."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from pyro_crl import load, metrics, simulate

from ..study import Result
from ..systems import files, scenes
from .recovery import fit_and_score, timed_fit

FILE_SIDE = 224


def balls(draw: int, folder: Path) -> Result:
    return fit_and_score(files.published(folder / "balls.npz"), seed=draw)


def usual(draw: int, _: Path) -> Result:
    return {"scene": scenes.scene_of(draw)} | fit_and_score(scenes.usual(draw))


def spare(draw: int, _: Path) -> Result:
    truth = scenes.spare(draw)
    return {"scene": scenes.scene_of(draw), "rows": len(truth.envs[0])} | fit_and_score(truth)


def split(draw: int, _: Path) -> Result:
    post, seconds = timed_fit(scenes.split(draw))
    return {"scene": scenes.scene_of(draw), "latents": len(post.latent_names), "seconds": seconds}


def from_files(count: int, _: Path) -> Result:
    """The time and the peak memory of the command, on so many JPEG files in five folders."""
    truth = simulate(4, rows=count // 5, scene="balls", measurement_noise=scenes.PIXEL_NOISE, seed=count)
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name, str(e)) for e in truth.envs]
        for folder, images in zip(folders, truth.envs.values(), strict=True):
            folder.mkdir()
            for i, pixels in enumerate(images):
                large = Image.fromarray(pixels).resize((FILE_SIDE, FILE_SIDE), Image.Resampling.BILINEAR)
                large.save(folder / f"{i:06}.jpg", quality=90)
        arguments = [
            "fit",
            *map(str, folders),
            "--observational",
            "0",
            "--out",
            f"{name}/result",
            "--no-progress",
        ]
        seconds, gigabytes = _measured(
            [sys.executable, "-c", "from pyro_crl._cli.main import main; main()", *arguments]
        )
        latents = dict(enumerate(load(f"{name}/result/posterior.safetensors").latents.values()))
    found = {"files": count, "mcc": metrics.mcc(latents, truth.latents), "seconds": seconds}
    return found | {"gigabytes": gigabytes}


def _measured(command: list[str]) -> tuple[float, float]:
    """The seconds that a command takes, and the most gigabytes that it and its children are seen to hold."""
    start, most = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            most = max(
                most, sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
            )
            time.sleep(0.05)
    if process.returncode:
        raise RuntimeError("The command failed.")
    return time.perf_counter() - start, most / 1e9
