import numpy as np
import pandas as pd
import pytest
from PIL import Image

from pyro_crl import load, simulate
from pyro_crl._cli.images import read_folders
from pyro_crl._cli.main import main


def folders(root, images, suffix=".png"):
    for name, rows in images.items():
        (root / name).mkdir()
        for i, pixels in enumerate(rows):
            Image.fromarray(pixels).save(root / name / f"{i:03}{suffix}")
    return [root / name for name in images]


def test_folders_of_images_are_fitted_and_replace_the_tables_of_an_earlier_result(hasty, tmp_path, capsys):
    envs = simulate(1, rows=80, scene="balls", intervened_means=4, measurement_noise=0.05).envs
    paths = folders(tmp_path, {"control": envs[0], "drug": envs[1]})
    (tmp_path / "drug" / "notes.txt").write_text("not an image")
    (tmp_path / "drug" / "._000.png").write_text("nor this")
    (out := tmp_path / "result").mkdir()
    (out / "effects.csv").write_text("of an earlier fit")
    flags = [
        "--observational",
        "control",
        "--effort",
        "quick",
        "--n-latents",
        "1",
        "--show-images",
        "--force",
    ]
    main(["fit", *(f"{path}/" for path in paths), "--out", str(out), *flags])
    latents = pd.read_csv(out / "latents.csv", index_col="file")
    assert latents.index.tolist() == [f"{i:03}.png" for i in range(80)] * 2
    assert latents.environment.tolist() == ["control"] * 80 + ["drug"] * 80
    again = load(out / "posterior.safetensors").transform(envs[0], "control")
    assert again[:, 0] == pytest.approx(latents.iloc[:80, 1], abs=1e-3)
    assert "from low to high" in (out / "report.html").read_text(encoding="utf-8")
    assert not (out / "effects.csv").exists() and "the library's network" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("suffix", "pixels", "expected"),
    [
        (".JPG", np.full((200, 300, 3), 90, np.uint8), np.full((43, 64, 3), 90)),
        (".png", np.full((20, 30, 4), 200, np.uint8), np.full((20, 30, 3), 200)),
        (".png", np.full((128, 128), 40_000, np.uint16), np.full((64, 64, 1), 40_000)),
        (".tif", np.full((128, 128), -0.25, np.float32), np.full((64, 64, 1), -0.25)),
        (".tiff", np.ones((10, 10), bool), np.full((10, 10, 1), 255)),
    ],
)
def test_images_are_shrunk_and_keep_their_values(suffix, pixels, expected, tmp_path):
    stacks = read_folders(folders(tmp_path, {"a": [pixels], "b": [pixels]}, suffix), False)
    assert stacks["b"].values[0] == pytest.approx(expected)


def test_the_pages_of_a_tiff_are_channels(tmp_path):
    first, *rest = (Image.fromarray(np.full((9, 9), 1000 * k, np.uint16)) for k in range(5))
    for path in (paths := folders(tmp_path, {"a": [], "b": []})):
        first.save(path / "cell.tif", save_all=True, append_images=rest)
    assert read_folders(paths, False)["a"].values[0, 4, 4].tolist() == [0, 1000, 2000, 3000, 4000]


FAULTS = {
    "001.png' can't be read as an image": lambda path: path.write_bytes(path.read_bytes()[:-200]),
    "001.png' has 20 × 21 pixels": lambda path: Image.new("L", (20, 21)).save(path),
    "001.png' has 20 × 20 pixels in 3 channels": lambda path: Image.new("RGB", (20, 20)).save(path),
    "has no PNG, JPEG or TIFF file": lambda path: [each.unlink() for each in path.parent.iterdir()],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_in_a_folder_is_named(message, tmp_path, rng):
    paths = folders(
        tmp_path, dict(zip("ab", rng.integers(256, size=(2, 2, 20, 20), dtype=np.uint8), strict=True))
    )
    FAULTS[message](tmp_path / "b" / "001.png")
    with pytest.raises(SystemExit, match=message):
        main(["fit", *map(str, paths), "--observational", "a", "--out", str(tmp_path / "result")])
    assert not (tmp_path / "result").exists()
