"""One term at a time, against the frequency s at which its formula reaches π/4."""

import numpy as np
import pytest

from nuvit_hf.io import read_particles

WAVELENGTH = 0.019687  # Å at 300 kV


def limit(coefficient, power):
    return pytest.approx((coefficient / (np.pi / 4)) ** (1 / power), rel=0.01)


def magnification(xx, yy):
    return {"rlnMagMat00": xx, "rlnMagMat01": 0, "rlnMagMat10": 0, "rlnMagMat11": yy, "rlnImageSize": 200}


@pytest.mark.parametrize(
    ("optics", "defocus", "expected"),
    [
        ({"rlnBeamTiltX": 0.6, "rlnBeamTiltY": -0.8}, 1e4, limit(2 * np.pi * 2.7e7 * WAVELENGTH**2 * 1e-3, 3)),
        ({"rlnOddZernike": "[0,0,-50,0,0,0]"}, 1e4, limit(50, 3)),
        ({"rlnOddZernike": "[40,0,0,20,0,0]"}, 1e4, limit(60, 3)),  # 20 (3s³ - 2s) + 40 s
        ({"rlnEvenZernike": "[200,0,300,0,0,0,100,0,0]"}, 1e4, limit(600, 4)),  # the lower orders cancel
        (magnification(1.01, 0.99), 2e4, None),  # it is applied
        (magnification(1, 1) | {"rlnBeamTiltX": 0, "rlnBeamTiltY": 0, "rlnOddZernike": "[0,0]"}, 1e4, None),
        ({"rlnBeamTiltX": 1e-4, "rlnBeamTiltY": 0}, 1e4, 1.0),
    ],
)
def test_relion_terms(write_star, optics, defocus, expected):
    assert read_particles(write_star(optics=optics, rlnDefocusU=defocus)).resolution_limit_angstrom == expected


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ("ctf/tilt_A", [0, 2.7e7 * 1e-3], limit(2 * np.pi * 2.7e7 * WAVELENGTH**2 * 1e-3, 3)),  # Cs × 1 mrad
        ("ctf/shift_A", [0.3, 0.4], limit(2 * np.pi * 0.5, 1)),
        ("ctf/trefoil_A", [9e4, 0], limit(2 * np.pi * WAVELENGTH**2 * 3e4, 3)),
        ("ctf/tetra_A", [0, 0, 4e6, 0], limit(2 * np.pi * WAVELENGTH**3 * 1e6, 4)),
        ("ctf/anisomag", [0, 0.01, 0.01, 0], limit(2 * np.pi * 0.01 * 400 / 4, 1)),
    ],
)
def test_cryosparc_terms_take_the_worst_row(write_cs, field, value, expected):
    fields = {"uid": [1, 2], "blob/path": [b"a.mrcs"] * 2, "blob/idx": [0, 1], "blob/shape": [[200, 200]] * 2}
    fields |= {"blob/psize_A": [2.0] * 2, "ctf/accel_kv": [300.0] * 2, field: [np.zeros(len(value)), value]}
    particles = read_particles(write_cs("p.cs", fields))
    assert particles.resolution_limit_angstrom == expected
    assert particles.subset([0]).resolution_limit_angstrom is None
