"""From a folder of image files to the rows of an environment."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps, ImageSequence
from tqdm.auto import tqdm

from .._environments.arrays import Stack
from .._environments.images import thumbnail_size

KINDS = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
DEEP_MODES = ("I", "F")  # the first letters of Pillow's modes with more than eight bits a pixel
FILES_AT_ONCE = 500  # bounds the work that is left when a file turns out to be damaged


def read_folders(folders: list[Path], progress: bool) -> dict[str, Stack]:
    """An environment for each folder, under its name. A row's index is the name of its file."""
    if len(folders) < 2 or not all(folder.is_dir() for folder in folders):
        raise ValueError(
            "Pass a folder of images for each environment, or else a table for each, as in data/*.csv. There "
            + ("is one folder." if len(folders) < 2 else "are both folders and other paths.")
        )
    names = [folder.absolute().name if folder.name != ".." else folder.resolve().name for folder in folders]
    if twins := [str(folder) for folder, name in zip(folders, names, strict=True) if names.count(name) > 1]:
        raise ValueError(
            f"The folders {', '.join(twins)} would name one environment twice. Rename or drop one."
        )
    listed = [_files(folder) for folder in folders]
    first = listed[0][0]
    example, kind = _read(first)
    stacks = {}
    with (
        tqdm(
            total=sum(map(len, listed)), desc="reading", unit="file", leave=False, disable=not progress
        ) as bar,
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
    ):
        for name, files in zip(names, listed, strict=True):
            values = np.empty((len(files), *example.shape), example.dtype)
            for start in range(0, len(files), FILES_AT_ONCE):
                for i, (pixels, own) in enumerate(
                    pool.map(_read, files[start : start + FILES_AT_ONCE]), start
                ):
                    if own != kind:
                        raise ValueError(
                            f"{str(files[i])!r} has {own}, and {str(first)!r} has {kind}. Save all images alike."
                        )
                    values[i] = pixels
                    bar.update()
            stacks[name] = Stack(values, pd.Index([file.name for file in files], name="file"))
    return stacks


def _files(folder: Path) -> list[Path]:
    """Hidden files are left out, as some systems put one beside each image."""
    files = sorted(p for p in folder.iterdir() if p.suffix.lower() in KINDS and not p.name.startswith("."))
    if not files:
        raise ValueError(
            f"The folder {str(folder)!r} has no PNG, JPEG or TIFF file. Pass folders that hold the images themselves; "
            f"or for tables pass the files, as in {str(folder)!r}/*.csv."
        )
    return files


def _read(path: Path) -> tuple[np.ndarray, str]:
    """A (height, width, channels) thumbnail, and what the file holds in words. A TIFF's pages are channels."""
    try:
        with Image.open(path) as file:
            pages = ImageSequence.Iterator(file) if file.format == "TIFF" else [file]
            shrunk, sizes = zip(*map(_shrunk, pages), strict=True)
        pixels = np.dstack(shrunk)
    except MemoryError:
        raise
    except Exception as error:  # Pillow has many errors for damaged files
        raise ValueError(
            f"{str(path)!r} can't be read as an image ({error}). Copy it again, or remove it."
        ) from error
    (width, height), channels = sizes[0], pixels.shape[2]
    depth = "8 bits" if pixels.dtype == np.uint8 else "more than 8 bits"
    return pixels, f"{width} × {height} pixels in {channels} channel{'s' * (channels > 1)} of {depth}"


def _shrunk(page: Image.Image) -> tuple[np.ndarray, tuple[int, int]]:
    """The pixels of a thumbnail, and the size of the page."""
    ImageOps.exif_transpose(page, in_place=True)
    mode = "F" if page.mode.startswith(DEEP_MODES) else "L" if Image.getmodebase(page.mode) == "L" else "RGB"
    width, height = thumbnail_size(*page.size)
    return np.asarray(page.convert(mode).resize((width, height), Image.Resampling.BILINEAR)), page.size
