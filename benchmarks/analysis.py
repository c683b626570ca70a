"""The analysis's figures: what a million particles cost, and the UMAP beside umap-learn's.

    OMP_NUM_THREADS=1 python benchmarks/analysis.py STRUCTURES [CASE ...]

STRUCTURES is as for cryoem.py. Data and runs go to runs/cryoem.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import numpy as np
from cryoem import NUVIT, RUNS, run
from measuring import run_measured, write_results
from playwright.sync_api import sync_playwright
from sklearn.manifold import trustworthiness

from nuvit_hf.cryoem.analysis.umap import umap_layout
from nuvit_hf.cryoem.reconstruction.saved import ParticleResults
from nuvit_hf.workflows import simulate_particles

HINGE = {"preset": "hinge", "count": 20_000, "snr": 0.1, "junk": 0.1, "seed": 1}  # tuning used another seed
MILLION = 1_000_000
OFFLINE = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]


def real_run(structures: Path) -> None:
    """Make the run that the cases start from, unless it is there."""
    if not (train := RUNS / "junk" / "train").exists():
        simulate_particles(structures / "1hzh.pdb.gz", train, **HINGE)
        run("junk", "reconstruct", train)


def million() -> dict[str, object]:
    """Give a real model a million made-up particles: its own, drawn again and jittered."""
    source, folder, rng = RUNS / "junk" / "run", RUNS / "junk" / "million", np.random.default_rng(0)
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("analysis*"))
    latents, table, thumbnails = ParticleResults.load(source)
    rows = np.append(np.arange(len(table)), rng.integers(len(table), size=MILLION - len(table)))
    table = table.iloc[rows].assign(index=np.sort(rng.choice(2 * MILLION, MILLION, replace=False)))
    for name in table.select_dtypes("float32"):
        table[name] *= rng.normal(1, 0.01, MILLION).astype(np.float32)
    latents = (latents[rows] + rng.normal(0, 0.1, (MILLION, latents.shape[1]))).astype(np.float32)
    ParticleResults(latents, table.reset_index(drop=True), thumbnails).save(folder)
    record = json.loads((folder / "run.json").read_text())
    record["particle_file"]["rows"] = 2 * MILLION
    (folder / "run.json").write_text(json.dumps(record))
    cost = run_measured([NUVIT, "analyze", folder])
    return {**cost, "report_mb": (folder / "report.html").stat().st_size / 1e6, **page_seconds(folder / "report.html")}


def page_seconds(report: Path) -> dict[str, float]:
    """Time the page in Chromium, by the CPU time of its main thread. Drawing the pixels is the GPU's work."""
    circle = "{x: turns.map((t) => Math.cos(t) + 0.5), y: turns.map(Math.sin)}"
    steps = {
        "click": "nuvit.pick(100)",
        "lasso": f"const turns = Array.from({{length: 200}}, (_, n) => n * Math.PI / 100); nuvit.select({circle})",
        "recolour": "document.getElementById('colour').value = 'residual'; nuvit.drawPlot()",
    }
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page()
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def clock() -> float:
            return next(
                x["value"] for x in session.send("Performance.getMetrics")["metrics"] if x["name"] == "ThreadTime"
            )

        page.goto(report.absolute().as_uri(), timeout=120_000)
        page.wait_for_selector("#explorer[aria-busy=false]", timeout=120_000)
        seconds = {"load_cpu_seconds": clock()}
        for name, script in steps.items():
            start = clock()
            page.evaluate(f"{script}.then(() => null)")
            seconds[f"{name}_cpu_seconds"] = clock() - start
    return seconds


def umap_rows() -> list[dict[str, object]]:
    """Lay out 10,000 of the run's latents. umap-learn's time includes its import and compiling, as in a command."""

    def peer(latents: np.ndarray) -> np.ndarray:
        from umap import UMAP

        return UMAP(random_state=0).fit_transform(latents)

    latents, rows = np.load(RUNS / "junk" / "run" / "z.npy")[:10_000], []
    for name, layout in {"nuvit": umap_layout, "umap-learn": peer}.items():
        start = time.process_time()
        places = layout(latents)
        rows.append({"case": name, "cpu_seconds": time.process_time() - start})
        rows[-1]["trustworthiness"] = trustworthiness(latents[:5000], places[:5000], n_neighbors=15)
        rows[-1]["continuity"] = trustworthiness(places[:5000], latents[:5000], n_neighbors=15)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("structures", type=Path)
    parser.add_argument("cases", nargs="*", help="default: million and umap")
    options = parser.parse_args()
    real_run(options.structures)
    for case in options.cases or ["million", "umap"]:
        if case == "umap":
            write_results("analysis_umap", umap_rows())
        else:
            write_results("analysis_scale", [{"particles": MILLION, **million()}])
