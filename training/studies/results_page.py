"""Write docs/results.md and the README's picture from the studies' rows.

python training/studies/results_page.py
"""

from collections.abc import Iterator
from pathlib import Path

import jinja2
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from study import ENOUGH_REPEATS, HERE, NAMES, RESULTS, Claim, Study, read_rows, run_name

from nuvit_hf.report.page import plot_style

DOCS = HERE.parents[1] / "docs"
_PICTURED = [
    ("lattices", "disorder_30"),
    ("diffraction", "patterns"),
    ("cryoem_classification", "mixture"),
    ("cifar", "cifar10"),
]
_COLOURS = {"spokes": "C0", "packets": "C0", "slices": "C0", "paper": "#8fbbda"}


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


def score_table(study: Study, rows: pd.DataFrame) -> list[list[str]]:
    """Return a header and a row of test scores for each encoder and variant. Folds are shown as their average."""
    column, averaged = f"test_{study.score}", {name for names in study.averages.values() for name in names}
    groups = [*study.averages.items(), *((x.title, [name]) for name, x in study.data.items() if name not in averaged)]
    table = [["Encoder", *(title for title, _ in groups)]]
    for own in _by_encoder(study, rows):
        parts = [own[own["data"].isin(names) & (set(names) <= set(own["data"]))] for _, names in groups]
        table.append([_title(study, own), *(_cell(part[column], column) for part in parts)])
    if (floor := f"test_consensus_{study.score}") in rows:
        means = (rows.loc[rows["data"].isin(names), floor].mean() for _, names in groups)
        table.append(["Floor: the consensus", *(_number(mean, column) for mean in means)])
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


def page(results: Path = RESULTS) -> str:
    """Return the Markdown of docs/results.md."""
    sections = []
    for name in NAMES:
        study, rows = Study.named(name), load_rows(results / f"{name}.csv")
        claims = [["Claim", "At our scale", "Score"], *([x.text, *verdict(study, rows, x)] for x in study.claims)]
        section = {"name": name, "study": study, "claims": claims, "scores": score_table(study, rows)}
        counts = {"done": len(rows), "planned": len(list(study.runs()))}
        machines = rows.groupby(rows["hardware"].str.removesuffix(" on 1 core(s)"), sort=False)["variant"].unique()
        sections.append(section | counts | {"machines": list(machines.items())})
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE), trim_blocks=True, keep_trailing_newline=True)
    return environment.get_template("results.md.jinja").render(sections=sections)


def _bars(axes: Axes, study: Study, rows: pd.DataFrame) -> None:
    shown = list(
        _by_encoder(study, rows[rows["encoder"].isin(["mlp", "cartesian_vit", "pixel_vit", "resnet", *_COLOURS])])
    )
    values = [100 * own["test_accuracy"].mean() for own in shown]
    colours = [_COLOURS.get(own["encoder"].iloc[0], "0.65") for own in shown]
    axes.bar_label(axes.barh([_title(study, own) for own in shown], values, color=colours), fmt="%.1f", padding=3)
    axes.set(title=f"{study.title}: {study.seconds:.0f} CPU seconds each", xticks=[], xlim=(0, 115))
    axes.spines["bottom"].set_visible(False)
    axes.invert_yaxis()


@plot_style()
def picture(results: Path = RESULTS) -> None:
    """Draw the test accuracies on some of the data sets."""
    figure = Figure(figsize=(10, 4.6))
    for axes, (name, data) in zip(figure.subplots(2, 2).flat, _PICTURED, strict=True):
        rows = load_rows(results / f"{name}.csv")
        _bars(axes, Study.named(name), rows[(rows["data"] == data) & (rows["variant"] == "")])
    figure.supxlabel("Test accuracy (%). Blue is NUViT. † uses each particle's pose and CTF.", fontsize=9)
    figure.savefig(DOCS / "images" / "results.png", dpi=110)


if __name__ == "__main__":
    (DOCS / "results.md").write_text(page(), encoding="utf-8")
    picture()
