"""`nuvit select`: write chosen particles as a subset."""

from pathlib import Path
from typing import Any, Unpack

import numpy as np

from nuvit_hf.cryoem.selection import Selection, choose_particles, choose_with_clusters, is_narrowed
from nuvit_hf.io import InputError
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.io.particles.subsets import needed_data_dir, row_filter, write_subset


def select(
    particles: str | Path, out: str | Path, *, each_cluster: bool = False, **selection: Unpack[Selection]
) -> dict[str, Any]:
    """Write the rows that `choose_particles` keeps to the new `.star` or `.cs` file `out`, and their indices beside it.

    An `out` that ends in `.npy` gets the indices alone. With `each_cluster`, `out` is a new folder, which gets a file
    for each of the run's clusters that has such rows.

    Returns:
        "kept" and "total", the numbers of rows; "files", the paths written; and "data_dir", the folder to give as
        `--data-dir` when the subset is read, or None if it needs none.
    """
    out, run = Path(out).expanduser(), selection.get("run")
    if run is None and (each_cluster or not is_narrowed(selection)):
        if each_cluster:
            raise InputError("--each-cluster takes the clusters of a run. Add --run with its folder.")
        raise InputError(
            "Nothing says which particles to keep. Give --indices FILE, or --run RUN with --cluster N or --no-junk."
        )
    refuse_existing(out)
    if not each_cluster:
        chosen = choose_particles(particles, **selection)
        written = write_subset(chosen, out)
    else:
        chosen, clusters = choose_with_clusters(particles, **selection)
        suffix = chosen.path.suffix.lower() if chosen.columns else ".npy"
        names = {number: f"cluster_{number:03d}{suffix}" for number in np.unique(clusters).tolist()}
        names |= {0: f"junk{suffix}"} if 0 in names else {}
        write_rows = row_filter(chosen)
        with atomic_path(out) as folder:
            for number, name in names.items():
                write_subset(chosen.subset(clusters == number), folder / name, write_rows)
        written = {"subset" if chosen.columns else "indices": out}
    data_dir = needed_data_dir(chosen, out / "subset" if each_cluster else out) if "subset" in written else None
    return {"kept": len(np.unique(chosen.rows)), "total": chosen.file_length, "files": written, "data_dir": data_dir}
