"""Particles from Gaussian blobs, by the formulas of image formation and with no code of the package."""

import mrcfile
import numpy as np
import pandas as pd
import starfile
from scipy.spatial.transform import Rotation

BOX, PIXEL, BLOB = 24, 8.0, 1.1  # pixels, Å, pixels
BODY = np.array([[0, 0, 0], [3, 1, 0], [-2, 3, 1], [1, -2, 3], [0, -1, -3.5]])  # x, y, z; no symmetry
ARMS = np.array([[-4.5, -2, 0], [4, -3, -2], [1, 4, -3]])
OPTICS = {"rlnVoltage": 300.0, "rlnSphericalAberration": 2.7, "rlnAmplitudeContrast": 0.1}


def atoms(state):
    return np.concatenate([BODY, ARMS[[state, state]]])


def true_volume(state):
    z, y, x = np.indices((BOX,) * 3) - BOX // 2
    squared = ((np.stack([x, y, z], -1)[..., None, :] - atoms(state)) ** 2).sum(-1)
    return (np.exp(-squared / 2 / BLOB**2).sum(-1) / (2 * np.pi * BLOB**2) ** 1.5).astype(np.float32)


def write_project(
    folder,
    count=600,
    states=2,
    noise=0.04,
    seed=0,
    gain=1.0,
    premultiplied=False,
    pose_error=0.0,
    flipped=False,
    stretch=None,
    body=None,
    odd=lambda s, angle: 0,
    even=lambda s, angle: 0,
    edit=None,
    **columns,
):
    """Write particles.star and its stack. `edit` may change the table; `columns` are added to it and obeyed."""
    rng = np.random.default_rng(seed)
    rotations, labels = Rotation.random(count, rng=rng), rng.integers(states, size=count)
    shifts, defocus = rng.uniform(-1.5, 1.5, (count, 2)), rng.uniform(1e4, 5e4, count)
    k = np.stack(np.meshgrid(*[np.fft.fftfreq(BOX)] * 2), -1)
    seen = k if stretch is None else k @ np.transpose(stretch)
    s2 = (seen**2).sum(-1) / PIXEL**2
    chi = np.pi * 0.019687 * defocus[:, None, None] * s2 - np.pi / 2 * 2.7e7 * 0.019687**3 * s2**2
    polar = np.sqrt(s2), np.arctan2(seen[..., 1], seen[..., 0])
    chi, waves_phase = chi - even(*polar), np.exp(1j * odd(*polar))
    ctf = (0.99**0.5 * np.sin(chi) + 0.1 * np.cos(chi)) * np.exp(-columns.get("rlnCtfBfactor", 0) * s2 / 4)
    ctf *= columns.get("rlnCtfScalefactor", 1)
    positions = np.stack([atoms(state) if body is None else body for state in labels]) @ rotations.as_matrix()[:, :2].mT
    waves = np.exp(-2j * np.pi * np.einsum("yxd,nad->nyxa", seen, positions)).sum(-1)
    waves *= np.exp(-2j * np.pi * np.einsum("yxd,nd->nyx", k, BOX // 2 - shifts))
    spectra = (
        waves_phase * waves * np.exp(-2 * (np.pi * BLOB) ** 2 * (seen**2).sum(-1)) * (np.abs(ctf) if flipped else ctf)
    )
    spectra += np.fft.fft2(rng.normal(0, noise, spectra.shape))
    images = np.fft.ifft2(spectra * ctf if premultiplied else spectra).real * gain

    written = rotations * Rotation.from_rotvec(rng.normal(0, pose_error / 3**0.5, (count, 3)), degrees=True)
    table = pd.DataFrame(written.inv().as_euler("ZYZ", True), columns=["rlnAngleRot", "rlnAngleTilt", "rlnAnglePsi"])
    table[["rlnOriginXAngst", "rlnOriginYAngst"]] = shifts * PIXEL
    table = table.assign(rlnDefocusU=defocus, rlnDefocusV=defocus, rlnDefocusAngle=0.0, rlnOpticsGroup=1, **columns)
    table = table.assign(rlnClassNumber=labels + 1, rlnImageName=[f"{n + 1}@stack.mrcs" for n in range(count)])
    optics = OPTICS | {"rlnOpticsGroup": 1, "rlnImagePixelSize": PIXEL, "rlnImageSize": BOX}
    optics["rlnCtfDataAreCtfPremultiplied"] = int(premultiplied)
    optics["rlnCtfDataArePhaseFlipped"] = int(flipped)
    if stretch is not None:
        optics |= {f"rlnMagMat{row}{column}": value for (row, column), value in np.ndenumerate(stretch)}
    (folder / "truth").mkdir(parents=True)
    mrcfile.write(folder / "stack.mrcs", images.astype(np.float32))
    starfile.write(
        {"optics": pd.DataFrame([optics]), "particles": edit(table) if edit else table}, folder / "particles.star"
    )
    for state in range(states):
        mrcfile.write(folder / "truth" / f"volume_{state + 1:03d}.mrc", true_volume(state), voxel_size=PIXEL)
    return folder / "particles.star"


def particle_arguments(particles):
    """Return what the processor needs to know of `read_particles`' particles, besides their images."""
    names = ("defocus_u", "defocus_v", "defocus_angle", "voltage", "spherical_aberration", "amplitude_contrast")
    known = {name: getattr(particles, name) for name in ("rotations", "shifts", "pixel_size")}
    return known | {"ctf": {name: getattr(particles, name) for name in names}, "return_tensors": "pt"}
