"""A script for UCSF ChimeraX."""

from collections.abc import Sequence

_FIRST_ID = 101  # clear of the models that a session already has


def chimerax_script(level: float, variance_level: float | None, series: Sequence[str]) -> str:
    """Return commands that open an analysis's maps at one contour level, and play the first trajectory.

    The script names only the analysis's own files, relative to itself. So the folder can move, and no name that a
    user chose is ever read as a command.

    Args:
        variance_level: None if there is no variance map.
        series: Folders of numbered maps: the clusters' first, then the trajectories'.
    """
    lines = ["# Open this file in ChimeraX. It finds the maps beside it."]
    lines += [f"open consensus.mrc id #{_FIRST_ID}", f"volume #{_FIRST_ID} step 1 level {level:.4g} color gray"]
    if variance_level is not None:
        number = _FIRST_ID + 1
        lines += [f"open variance.mrc id #{number}", f"volume #{number} step 1 level {variance_level:.4g} color red"]
    for number, folder in enumerate(series, _FIRST_ID + 2):
        lines.append(f"open {folder}/*.mrc vseries true id #{number} name {folder.replace('/', '_')}")
        lines.append(f"volume #{number} step 1 level {level:.4g} color cornflowerblue")
    lines += ["set bgColor white", "lighting soft", "view"]
    if len(series) > 1:
        played, last = _FIRST_ID + 3, _FIRST_ID + 1 + len(series)
        hidden = ",".join(str(number) for number in range(_FIRST_ID, last + 1) if number != played)
        lines.append(f"hide #!{hidden} models")
        lines.append(f"# To play another: vseries stop #{played}; hide #!{played} models; show #!{last} models; and")
        lines.append(f"# the line below with #{last}.")
        lines.append(f"vseries play #{played} direction oscillate loop true maxFrameRate 8")
    return "\n".join(lines) + "\n"
