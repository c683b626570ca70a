"""What an analysis hands to its plots and its report."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nuvit_hf.cryoem.analysis.latent_space import LatentSpace
from nuvit_hf.cryoem.analysis.maps import Preview
from nuvit_hf.cryoem.reconstruction.saved import ParticleResults

LABELS = {
    "cluster": "Cluster",
    "defocus_angstrom": "Defocus (Å)",
    "view_tilt_degrees": "View: tilt (°)",
    "view_rot_degrees": "View: rot (°)",
    "junk_probability": "Probability of junk",
    "contrast": "Contrast",
    "micrograph": "Micrograph",
    "micrograph_scale": "Micrograph: scale",
    "micrograph_b_factor": "Micrograph: B-factor (Å²)",
    "micrograph_noise": "Micrograph: noise level",
    "optics_group": "Optics group",
    "input_class": "Class in the input",
    "residual": "Residual",
    "match": "Match with the consensus",
    "outlier_score": "Outlier score",
    **{f"pc{number}": f"PC {number}" for number in (1, 2, 3)},
    **{f"umap{number}": f"UMAP {number}" for number in (1, 2)},
}


class StateResults(NamedTuple):
    """What only a molecule that varies has.

    Attributes:
        clusters: A row for each cluster.
        frames: A row for each frame of each trajectory.
        projections: For "clusters" and each trajectory's folder, `(n, 3, d, d)` maps summed along z, y and x.
        variance: `(D, D, D)`.
    """

    space: LatentSpace
    clusters: pd.DataFrame
    frames: pd.DataFrame
    projections: dict[str, NDArray[np.float32]]
    variance: NDArray[np.float32]


class Analysis(NamedTuple):
    """`particles.table` here also has the cluster and the coordinates. `consensus` and `mask` are `(D, D, D)`."""

    particles: ParticleResults
    states: StateResults | None
    consensus: NDArray[np.float32]
    mask: NDArray[np.float32]
    preview: Preview
    contour_level: float
    field_of_view_angstrom: float
