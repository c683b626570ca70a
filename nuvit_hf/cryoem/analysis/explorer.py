"""The interactive part of a reconstruction's report, with its data and plotly.js inside it."""

import base64
import gzip
from importlib.resources import files
from io import BytesIO
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from markupsafe import Markup
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from plotly.offline import get_plotlyjs

from nuvit_hf.cryoem.analysis.findings import LABELS, Analysis
from nuvit_hf.cryoem.analysis.plots import JUNK_COLOUR, MOST_NUMBERED, PALETTE
from nuvit_hf.train.rows import sample_rows

_DRAWN = 25_000
_COORDINATE_BITS = 10**8  # shared by all the particles' coordinates, which the lasso needs
_VIEWS = {
    "UMAP": ("umap1", "umap2"),
    "PCA 1 and 2": ("pc1", "pc2"),
    "PCA 1 and 3": ("pc1", "pc3"),
    "Junk": ("match", "residual"),
}
_SPRITE_COLUMNS = 50
_HIGHEST_RESIDUAL = 5  # times the median. A few wild images would otherwise use up the range of the bits


def _pack(values: ArrayLike, bits: int = 16) -> dict[str, Any]:
    """Encode an array as `low + step · n`, with the bytes of n in planes, gzipped. Integers stay exact."""
    array = np.ravel(values)
    low, span = (float(array.min()), float(array.max()) - float(array.min())) if array.size else (0.0, 0.0)
    step = span / (2**bits - 1) if array.dtype.kind == "f" and span else 1.0
    codes = np.rint((array.astype(float) - low) / step).astype("<u4")
    planes = codes.view(np.uint8).reshape(-1, 4).T[: (int(codes.max(initial=1)).bit_length() + 7) // 8]
    data = base64.b64encode(gzip.compress(planes.tobytes(), 6, mtime=0)).decode()
    return {"low": low, "step": step, "length": array.size, "gzip": data}


def _colouring(column: pd.Series) -> dict[str, Any]:
    if not isinstance(column.dtype, pd.CategoricalDtype):
        ends = np.quantile(column, (0.005, 0.995)).tolist()
        return {"label": LABELS[str(column.name)], "values": _pack(column), "range": ends}
    names = list(map(str, column.cat.categories))
    colours = [PALETTE[code % len(PALETTE)] for code in range(len(names))]
    if column.name == "cluster" and names[0] == "0":
        names, colours = ["junk", *names[1:]], [JUNK_COLOUR, *colours[:-1]]
    return {"label": LABELS[str(column.name)], "values": _pack(column.cat.codes), "names": names, "colours": colours}


def _sprite(images: NDArray[np.uint8]) -> str:
    """Tile `(T, d, d)` images into one JPEG, with y upwards."""
    padded = np.pad(images[:, ::-1], [(0, -len(images) % _SPRITE_COLUMNS), (0, 0), (0, 0)])
    sheet = padded.reshape(-1, _SPRITE_COLUMNS, *images.shape[1:]).swapaxes(1, 2)
    stream = BytesIO()
    Image.fromarray(sheet.reshape(-1, _SPRITE_COLUMNS * images.shape[2])).save(stream, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(stream.getvalue()).decode()


def _page_data(findings: Analysis) -> dict[str, Any]:
    (latents, table, thumbnails), preview = findings.particles, findings.preview
    centres = findings.states.space.centres if findings.states else np.zeros(0, np.int64)
    paths = findings.states.space.trajectories if findings.states else {}
    sample = sample_rows(np.arange(len(table)), _DRAWN)
    drawn = np.unique(np.concatenate([sample, thumbnails.positions, centres, *paths.values()]))
    views = {name: pair for name, pair in _VIEWS.items() if set(pair) <= set(table)}
    if "pc1" in table and "pc2" not in table:
        views = {"PCA 1": ("pc1", "match")} | {name: pair for name, pair in views.items() if name != "UMAP"}
    axes = table[sorted({name for pair in views.values() for name in pair})]
    axes = axes.assign(residual=table["residual"].clip(upper=_HIGHEST_RESIDUAL * table["residual"].median()))
    bits = int(np.clip(_COORDINATE_BITS // axes.size, 10, 16))
    shown = table.astype({"cluster": "category"}).iloc[drawn]
    colours = [name for name in LABELS if name in table and not name.startswith(("pc", "umap"))]
    return {
        "indexSteps": _pack(np.diff(table["index"], prepend=0)),
        "axes": {name: {"label": LABELS[str(name)], "values": _pack(values, bits)} for name, values in axes.items()},
        "views": list(views.items()),
        "drawn": _pack(drawn),
        "latents": _pack(latents[drawn]),
        "varies": bool(findings.states),
        "centres": np.searchsorted(drawn, centres).tolist() if len(centres) <= MOST_NUMBERED else [],
        "colours": [(name, _colouring(shown[name])) for name in colours if findings.states or name != "cluster"],
        "trajectories": [(name, np.searchsorted(drawn, frames).tolist()) for name, frames in paths.items()],
        "thumbnails": {
            "points": _pack(np.searchsorted(drawn, thumbnails.positions)),
            "size": thumbnails.images.shape[1],
            "sprite": _sprite(thumbnails.images),
        },
        "maps": {
            "size": preview.basis.shape[1],
            "pixelSize": preview.pixel_size,
            "origin": preview.origin,
            "level": findings.contour_level,
            "consensus": _pack(preview.basis[0]),
            "changes": [_pack(change, 8) for change in preview.basis[1:]],
            "anchors": preview.anchors.tolist(),
            "width": float(preview.width),
            "mixing": _pack(preview.mixing),
        },
    }


def explorer(findings: Analysis) -> Markup:
    """Return HTML that serves as the text of a `Section`."""
    folder = files("nuvit_hf.cryoem.analysis")
    style, *scripts = ((folder / x).read_text("utf-8") for x in ("explorer.css", "map_view.js", "explorer.js"))
    environment = jinja2.Environment(loader=jinja2.PackageLoader("nuvit_hf.cryoem.analysis", "."), autoescape=True)
    return Markup(
        environment.get_template("explorer.html.jinja").render(
            data=_page_data(findings), style=style, scripts=[get_plotlyjs(), *scripts]
        )
    )
