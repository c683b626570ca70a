"""`nuvit embed`: particles to their latents, and any other data to the encoder's features."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from nuvit_hf.classify.loading import as_paths, load_unlabelled, places_of
from nuvit_hf.classify.streaming import stream
from nuvit_hf.cryoem.reconstruction.embedding import embed_particles, load_reconstruction
from nuvit_hf.io import InputError, read_particles
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.io.items import FileOptions, for_model, separate
from nuvit_hf.io.kspace.options import refuse_unused
from nuvit_hf.io.tables import write_csv
from nuvit_hf.models.devices import Device
from nuvit_hf.train.hardware import choose_device, enough_memory
from nuvit_hf.train.saved_models import load_any_model, load_config


def names_beside(out: Path) -> Path:
    """Name the table that says whose features the rows of an `.npy` file are."""
    return out.with_name(f"{out.name}.names.csv")


@enough_memory("Close other programs that use it.")
def embed(
    model: str | Path,
    particles: str | Path | Iterable[str | Path],
    out: str | Path | None = None,
    *,
    on_error: Callable[[InputError], object] | None = None,
    device: Device | None = None,
    **files: Unpack[FileOptions],
) -> NDArray[np.float32] | pd.DataFrame:
    """Return a row of numbers for each item, and save them to `out`.

    Args:
        particles: For a reconstruction, one particle file, with poses in the frame of the model's own. For any other
            model, whatever `predict` takes.
        out: A new `.npy` file, beside which a table of the names goes. Features may go into one `.csv` file instead.
        on_error: As for `predict`.
    Returns:
        A reconstruction's `(N, L)` latents, or a table of the pooled features with the files as its index.
    """
    device, paths, out = choose_device(device), as_paths(particles), None if out is None else Path(out)
    for path in (out, names_beside(out)) if out else ():
        refuse_existing(path)
    if "NUViTForReconstruction" in (load_config(model).architectures or ()):
        if len(paths) > 1:
            raise InputError(f"{model} is a reconstruction, which embeds one particle file at a time. Give one.")
        particle_files, others = separate(files)
        refuse_unused(paths[0], others)
        found = read_particles(paths[0], **particle_files)
        latents = embed_particles(load_reconstruction(model, device), found)
        _save(latents, out)
        return latents
    table = _features(model, paths, on_error, device, files)
    if out and out.suffix.lower() == ".csv":
        write_csv(out, table.reset_index())
    elif out:
        write_csv(names_beside(out), table.index.to_frame())
        _save(table.to_numpy(), out)
    return table


def _save(values: NDArray[np.float32], out: Path | None) -> None:
    if out is not None:
        with atomic_path(out) as path, path.open("wb") as file:
            np.save(file, values)


def _features(
    model: str | Path,
    paths: list[Path],
    on_error: Callable[[InputError], object] | None,
    device: torch.device,
    files: FileOptions,
) -> pd.DataFrame:
    network, processor = load_any_model(model)
    encoder, places = network.base_model.to(device), []
    parts = [np.zeros((0, encoder.config.hidden_size), np.float32)]
    for source in load_unlabelled(paths, **for_model(files, processor.diffraction)):
        for rows, found in stream(
            encoder, processor, source, lambda x: encoder(**x).pooler_output.numpy(force=True), on_error
        ):
            places += places_of(source, rows)
            parts.append(found)
    names, table = pd.DataFrame(places or {"file": []}), pd.DataFrame(np.concatenate(parts)).add_prefix("feature_")
    return table.set_index([names[column] for column in names])
