"""Self-contained HTML pages. Every value is escaped, and every picture is inlined."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from typing import Any, NamedTuple

import jinja2
import matplotlib
import yaml
from matplotlib.figure import Figure

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # class and file names are text, whatever dollar signs they hold
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


class Section(NamedTuple):
    """A heading, with any of a paragraph, a table (its first row is the header), a figure and a block of code."""

    title: str
    text: str = ""
    table: Sequence[Sequence[object]] = ()
    figure: Figure | None = None
    code: str = ""


@contextmanager
def plot_style() -> Iterator[None]:
    """Make and render figures inside this, as a context or a decorator."""
    with matplotlib.rc_context(_STYLE):
        yield


def provenance(record: Mapping[str, Any]) -> list[Section]:
    """Return the sections that say how a run was made."""
    return [
        Section("Recipe", code=yaml.safe_dump(record["recipe"], sort_keys=False)),
        Section("Versions", ", ".join(f"{name} {version}" for name, version in record["versions"].items())),
    ]


def _inline(figure: Figure) -> str:
    stream = BytesIO()
    figure.savefig(stream, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()


def render_page(title: str, sections: Sequence[Section]) -> str:
    """Return the page's HTML."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("nuvit_hf.report", "."), autoescape=True)
    return environment.get_template("page.html.jinja").render(title=title, sections=sections, inline=_inline)
