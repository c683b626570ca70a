"""Slow, direct image formation from a written project. It shares no code with the simulator."""

import json

import mrcfile
import numpy as np
import starfile
from scipy.spatial.transform import Rotation

LOPSIDED = np.array([[0, 0, 0], [17, 2, -3], [-4, 11, 6], [3, -5, 21], [9, 8, 1], [-13, -2, -8]], float)
LOPSIDED -= LOPSIDED.mean(0)
NOISELESS = 1e10


def write_pdb(path, positions, element="C"):
    """Write one atom per residue of chain A, numbered from 1."""
    lines = [
        f"ATOM  {n:5d}  CA  ALA A{n:4d}    {x:8.3f}{y:8.3f}{z:8.3f}  1.00  0.00          {symbol:>2}\n"
        for n, ((x, y, z), symbol) in enumerate(zip(positions, np.resize(element, len(positions)), strict=True), 1)
    ]
    path.write_text("".join(lines))
    return path


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def fitted_error(actual, expected):
    """The relative error after fitting one positive scale."""
    return relative_error(actual, expected * abs(np.vdot(expected, actual) / np.vdot(expected, expected)))


class Project:
    def __init__(self, star):
        self.folder = star.parent
        blocks = starfile.read(star)
        self.optics, self.rows = blocks["optics"].iloc[0], blocks["particles"]
        self.box, self.pixel = int(self.optics.rlnImageSize), self.optics.rlnImagePixelSize
        names = [name.split("@") for name in self.rows.rlnImageName]
        stacks = {path: mrcfile.read(self.folder / path) for path in {path for _, path in names}}
        self.images = np.stack([stacks[path].reshape(-1, self.box, self.box)[int(n) - 1] for n, path in names])
        angles = self.rows[["rlnAngleRot", "rlnAngleTilt", "rlnAnglePsi"]].to_numpy(copy=True)
        self.rotations = Rotation.from_euler("ZYZ", angles, degrees=True).as_matrix().transpose(0, 2, 1)
        self.volumes = np.stack([mrcfile.read(path) for path in sorted(self.folder.glob("truth/volume_*.mrc"))])
        self.truth = dict(np.load(self.folder / "truth" / "particles.npz"))
        self.record = json.loads((self.folder / "simulation.json").read_text())

    def voxel_positions(self):
        """`(D³, 3)` x, y, z in Å, in the order of a flattened volume."""
        return (np.indices((self.box,) * 3).reshape(3, -1).T[:, ::-1] - self.box // 2) * self.pixel

    def image_of_points(self, index, positions, weights, b_factor=0.0, rotation=None):
        """Sum the image of row `index` directly over points at `positions` Å."""
        row, optics = self.rows.iloc[index], self.optics
        rotation = self.rotations[index] if rotation is None else rotation
        ky, kx = (np.indices((self.box, self.box)) - self.box // 2) / self.box
        s = np.stack([kx, ky, 0 * kx], -1) / self.pixel
        s2 = (s**2).sum(-1)
        volts = optics.rlnVoltage * 1e3
        wavelength = 12.2639 / np.sqrt(volts + 0.97845e-6 * volts**2)
        defocus = (row.rlnDefocusU + row.rlnDefocusV) / 2 + (row.rlnDefocusU - row.rlnDefocusV) / 2 * np.cos(
            2 * (np.arctan2(ky, kx) - np.radians(row.rlnDefocusAngle))
        )
        chi = np.pi * wavelength * defocus * s2 + np.radians(row.rlnPhaseShift)
        chi -= np.pi / 2 * optics.rlnSphericalAberration * 1e7 * wavelength**3 * s2**2
        ctf = np.sqrt(1 - optics.rlnAmplitudeContrast**2) * np.sin(chi) + optics.rlnAmplitudeContrast * np.cos(chi)
        shift = np.exp(2j * np.pi * (s[..., 0] * row.rlnOriginXAngst + s[..., 1] * row.rlnOriginYAngst))
        spectrum = (
            ctf * shift * np.exp(-b_factor * s2 / 4) * (np.exp(-2j * np.pi * s @ rotation @ positions.T) @ weights)
        )
        spectrum[kx**2 + ky**2 >= 0.25] = 0
        return np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(spectrum))).real
