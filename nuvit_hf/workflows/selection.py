"""`nuvit select`: write chosen particles as a subset."""

from pathlib import Path
from typing import Any, Unpack

from nuvit_hf.cryoem.selection import Selection, choose_particles, is_narrowed
from nuvit_hf.io import InputError
from nuvit_hf.io.files import refuse_existing
from nuvit_hf.io.particles.subsets import needed_data_dir, write_subset


def select(particles: str | Path, out: str | Path, **selection: Unpack[Selection]) -> dict[str, Any]:
    """Write the rows that `choose_particles` keeps to the new `.star` or `.cs` file `out`, and their indices beside it.

    An `out` that ends in `.npy` gets the indices alone.

    Returns:
        "kept" and "total", the numbers of rows; "files", the paths written; and "data_dir", the folder to give as
        `--data-dir` when the subset is read, or None if it needs none.
    """
    out = Path(out).expanduser()
    if selection.get("run") is None and not is_narrowed(selection):
        raise InputError(
            "Nothing says which particles to keep. Give --indices FILE, or --run RUN with --cluster N or --no-junk."
        )
    refuse_existing(out)
    chosen = choose_particles(particles, **selection)
    written = write_subset(chosen, out)
    data_dir = needed_data_dir(chosen, out) if "subset" in written else None
    return {"kept": len(chosen), "total": chosen.file_length, "files": written, "data_dir": data_dir}
