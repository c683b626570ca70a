"""Write docs/resnet.md, docs/results.md and their pictures from the studies' rows.

python training/studies/results_page.py
"""

import math
from collections.abc import Iterator
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from study import AGAINST_RESNET, ENOUGH_REPEATS, HERE, OF_THE_PAPER, RESULTS, Claim, Study, read_rows, run_name

from nuvit_hf.report.page import plot_style

DOCS = HERE.parents[1] / "docs"
PAGES = {"resnet": AGAINST_RESNET, "results": OF_THE_PAPER}
_COLOURS = {"best": "C0", "paper": "#8fbbda", "ceiling": "0.85"}


def load_rows(path: Path) -> pd.DataFrame:
    """Return a study's rows, with a "name" as claims give it."""
    rows = pd.DataFrame(read_rows(path) or {"data": [], "encoder": [], "variant": [], "seed": []})
    return rows.assign(name=list(map(run_name, rows["encoder"], rows["variant"])))


def _number(value: float, column: str) -> str:
    return f"{100 * value:z.1f}" if column.endswith("accuracy") else f"{value:z.3f}"


def _cell(values: pd.Series, column: str) -> str:
    spread = f" ± {_number(values.std(), column)}" if len(values) > 1 else ""
    return _number(values.mean(), column) + spread if len(values) else ""


def _title(study: Study, rows: pd.DataFrame) -> str:
    """Name the one encoder and variant of these rows."""
    first = rows.iloc[0]
    return "; ".join(filter(None, [study.encoders[first["encoder"]].title, first["variant"]])) + " †" * int(
        first["uses_poses"]
    )


def _by_encoder(study: Study, rows: pd.DataFrame) -> Iterator[pd.DataFrame]:
    for encoder, variant in dict.fromkeys((run.encoder, run.case.variant) for run in study.runs()):
        if len(own := rows[(rows["encoder"] == encoder) & (rows["variant"] == variant)]):
            yield own


def score_table(study: Study, rows: pd.DataFrame, column: str) -> list[list[str]]:
    """Return a header and a row for each encoder and variant. An average shows once all its data sets are there."""
    rows = rows.dropna(subset=column)
    groups = [(data.title, [name]) for name, data in study.data.items() if name in set(rows["data"])]
    groups += [group for group in study.averages.items() if set(group[1]) <= set(rows["data"])]
    table = [["Encoder", *(title for title, _ in groups)]]
    for own in _by_encoder(study, rows):
        parts = [own[own["data"].isin(names) & (set(names) <= set(own["data"]))] for _, names in groups]
        table.append([_title(study, own), *(_cell(part[column], column) for part in parts)])
    return table


def cost_table(study: Study, rows: pd.DataFrame) -> list[list[str]]:
    """Return the means of what each encoder's runs took."""
    formats = {"parameters": ",.0f", "learning_rate": ".2g", "epochs": ".1f", "core_seconds": ".0f", "peak_gb": ".1f"}
    table = [["Encoder", "Parameters", "Learning rate", "Epochs", "Core-seconds", "Peak GB"]]
    for own in _by_encoder(study, rows.dropna(subset="epochs")):
        table.append([_title(study, own), *(f"{own[name].mean():{style}}" for name, style in formats.items())])
    return table


def _learned(study: Study, rows: pd.DataFrame) -> pd.Series:
    if study.task == "reconstruction":
        return rows["test_fsc_auc"] - rows["test_consensus_fsc_auc"] >= study.margin
    return rows["test_accuracy"] >= (study.learned_above or 0)


def verdict(study: Study, rows: pd.DataFrame, claim: Claim) -> tuple[str, str]:
    """Judge a claim against the strongest of its rivals. Return the verdict and the scores that it rests on."""
    column = claim.column or f"test_{study.score}"
    margin = study.margin if claim.column is None else Study.model_fields["margin"].default
    scores = {}
    for name in (claim.first, *claim.others):
        own = rows[(rows["name"] == name) & rows["data"].isin(claim.data)]
        if set(own["data"]) != set(claim.data):
            return "Not run yet", ""
        scores[name] = own.set_index(["data", "seed"])[column]
    strongest = max(claim.others, key=lambda name: scores[name].mean())
    ours, rival = scores[claim.first], scores[strongest]
    gaps = (ours - rival).dropna()
    if claim.data not in study.averages.values():  # only folds are repeats, beside seeds
        gaps = gaps.groupby("seed").mean()
    gap, evidence = gaps.mean(), f"{_number(ours.mean(), column)} against {_number(rival.mean(), column)}"
    judged = rows[rows["name"].isin(scores) & rows["data"].isin(claim.data)]
    if not _learned(study, judged).any():
        return "Not testable: all stayed near the floor", evidence
    evidence += f" ({_title(study, rows[rows['name'] == strongest])})"
    if len(gaps) < ENOUGH_REPEATS and abs(gap) < margin and not claim.gain:
        return f"Too close to call without {ENOUGH_REPEATS} seeds", evidence
    differs = abs(gap) >= margin if len(gaps) < ENOUGH_REPEATS else abs(gap) > 2 * gaps.sem()
    if claim.expects == "same":
        return "Did not hold" if differs and abs(gap) >= margin else "Held", evidence
    if not differs or gap < 0:
        return "Did not hold" if differs else "Did not hold: no clear difference", evidence
    return "Held" if gap >= claim.gain / 2 else "Held in sign, but smaller", evidence


def page(title: str, results: Path = RESULTS) -> str:
    """Return the Markdown of one of `PAGES`."""
    sections = []
    for name in PAGES[title]:
        study, rows = Study.named(name), load_rows(results / f"{name}.csv")
        tables = {title: score_table(study, rows, column) for column, title in study.tables.items() if column in rows}
        tables |= {"Cost of a run": cost_table(study, rows)} if "epochs" in rows else {}
        claims = [["Claim", "At our scale", "Score"], *([x.text, *verdict(study, rows, x)] for x in study.claims)]
        counts = {"done": len(rows), "planned": len(list(study.runs()))}
        sections.append({"name": name, "study": study, "claims": claims, "tables": tables, **counts})
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE), trim_blocks=True, keep_trailing_newline=True)
    return environment.get_template(f"{title}.md.jinja").render(sections=sections)


def _panels(study: Study, are_all: bool) -> list[tuple[str, list[str]]]:
    """Return titles and data sets: a study's folds together, or else its first data set or all of them."""
    names = list(dict.fromkeys(run.data for run in study.runs()))[: None if are_all else 1]
    return list(study.averages.items()) or [(study.data[name].title, [name]) for name in names]


def _bars(axes: Axes, study: Study, rows: pd.DataFrame, title: str, data: list[str]) -> None:
    column = f"test_{study.score}"
    rows = rows[rows["data"].isin(data) & (rows["variant"] == "")].dropna(subset=column)
    shown = list(_by_encoder(study, rows))
    values, floor = np.array([own[column].mean() for own in shown]), rows.get("test_consensus_fsc_auc")
    left = 0 if floor is None else floor.mean()
    colours = [_COLOURS.get(own["encoder"].iloc[0], "0.6") for own in shown]
    bars = axes.barh([_title(study, own).partition(":")[0] for own in shown], values - left, left=left, color=colours)
    axes.bar_label(bars, [_number(value, column) for value in values], padding=3)
    axes.set_title(f"{study.title}: {title}", loc="right")
    axes.set(xlabel="Test accuracy (%)" if floor is None else "FSC-AUC of unseen particles, from the floor", xticks=[])
    axes.margins(x=0.2)
    axes.invert_yaxis()


@plot_style()
def picture(title: str, results: Path = RESULTS) -> None:
    """Draw the test scores of one of `PAGES`."""
    loaded = [(Study.named(name), load_rows(results / f"{name}.csv")) for name in PAGES[title]]
    loaded = [(study, rows) for study, rows in loaded if f"test_{study.score}" in rows]
    panels = [(study, rows, *panel) for study, rows in loaded for panel in _panels(study, title == "resnet")]
    height, most = math.ceil(len(panels) / 2), max(len(study.encoders) for study, _ in loaded)
    figure = Figure(figsize=(10, (0.65 + 0.24 * most) * height))
    for number, panel in enumerate(panels, 1):
        _bars(figure.add_subplot(height, 2, number), *panel)
    if any(rows["uses_poses"].any() for _, rows in loaded):
        figure.text(0.99, 0.04, "† uses each particle's pose and CTF", ha="right")
    figure.savefig(DOCS / "images" / f"{title}.png", dpi=110)


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / f"{name}.md").write_text(page(name), encoding="utf-8")
        picture(name)
