"""`nuvit simulate mri`: the k-space that a scanner would measure for images or scans."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.loading import TABLE_NAME, load_splits
from nuvit_hf.classify.sources import ImageSource
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.io.tables import write_csv
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.simulate.mri import Acquisition
from nuvit_hf.train.saved_models import load_config, load_processor
from nuvit_hf.train.settings_files import read_settings
from nuvit_hf.train.splits import split_named

MIN_SIZE, MAX_SIZE = 16, 1024
logger = logging.getLogger(__name__)


def simulate_mri(
    data: str | Path,
    out: str | Path,
    *,
    split: str | None = None,
    like: str | Path | None = None,
    size: int | None = None,
    seed: int = 0,
    label_column: str | None = None,
    group_by: str | None = None,
    **settings: Any,
) -> Path:
    """Write a `.npy` file of k-space for each example of `data`, and return the table that lists them.

    Args:
        data: Labelled images or scans, in any form that `train` takes.
        split: Only this split.
        like: A model whose plane, field of view and number of slices the scans get. By default, as training would.
        size: The side that the images are resized to. By default, their median side.
        settings: Those of `simulate.mri.Acquisition`: `sampling`, `acceleration`, `coils` and `noise`.
    """
    acquisition = read_settings(settings, Acquisition, "The options")
    refuse_existing(Path(out))
    splits = load_splits(data, ColumnChoice(label_column, group_by))
    if split is not None:
        if (name := split_named(split) or split) not in splits:
            raise InputError(f"{data} has no {split} split, only {', '.join(splits)}. Name one of those.")
        splits = {name: splits[name]}
    first = next(iter(splits.values()))
    survey = first.source.survey(first.rows)
    if survey.is_complex or survey.is_particles:
        raise InputError(f"{data} does not hold magnitude images or scans. Give data that does.")
    size = max(survey.side, MIN_SIZE) if size is None else size
    if not MIN_SIZE <= size <= MAX_SIZE or seed < 0:
        raise InputError(f"The side is {size} and the seed {seed}. Give a --size of 16 to 1,024 and a --seed from 0.")
    processor = NUViTImageProcessor(size, value_scale=survey.value_scale)
    if like is not None:
        load_config(like)
        theirs = load_processor(like)
        slicing = {name: getattr(theirs, name) for name in ("slice_plane", "field_of_view_mm", "num_slices")}
        processor = processor.with_settings(**slicing)
    processor = processor.with_settings(**first.source.calibrate(first.rows, processor, torch.device("cpu")))
    if set(splits) == {"train"}:
        logger.warning("Warning: this is training data. evaluate cannot tell its k-space from that of new examples.")
    trajectory, reading = acquisition.trajectory(size), {"axes": "slice,coil,y,x"}
    reading |= {"kspace_centre": "middle", "image_centre": "middle"}
    if trajectory is not None:
        reading = {"axes": "slice,coil,spoke,sample", "trajectory": "trajectory.npy", "matrix": str(size)}
        reading["trajectory_unit"] = "radians_per_pixel"

    subjects = np.unique(np.concatenate([[] if x.groups is None else x.groups for x in splits.values()]))
    rows: list[dict[str, str]] = []
    progress = tqdm(total=sum(map(len, splits.values())), desc="Simulating", unit="", delay=1)
    with atomic_path(Path(out)) as folder, progress:
        folder.mkdir()
        if trajectory is not None:
            np.save(folder / "trajectory.npy", trajectory[..., 1] + 1j * trajectory[..., 0])
        for name, examples in splits.items():
            assert isinstance(examples.source, ImageSource)
            items = (item for chunk in examples.source.prepared(examples.rows, processor) for item in chunk)
            for number, slices in enumerate(items):
                row = {"path": f"{len(rows):06d}.npy", "label": examples.classes[examples.labels[number]]}
                if examples.groups is not None:  # numbered, since a subject's name may be a path
                    row["subject"] = str(np.searchsorted(subjects, examples.groups[number]) + 1)
                rng = np.random.default_rng([seed, len(rows)])
                np.save(folder / row["path"], acquisition.measure(slices[:, 0].numpy(), rng))
                rows.append(row | {"split": name} | reading)
                progress.update()
        write_csv(folder / TABLE_NAME, pd.DataFrame(rows).astype({"label": "category"}))
    return Path(out, TABLE_NAME)
