import mrcfile
import numpy as np
import pandas as pd
import pytest
import starfile

OPTICS = {
    "rlnOpticsGroup": [1],
    "rlnVoltage": 300.0,
    "rlnSphericalAberration": 2.7,
    "rlnAmplitudeContrast": 0.1,
    "rlnImagePixelSize": 2.0,
    "rlnImageSize": 8,
}
PARTICLES = {
    "rlnImageName": ["1@a.mrcs", "2@a.mrcs", "3@a.mrcs"],
    "rlnOpticsGroup": 1,
    "rlnDefocusU": 15000.0,
    "rlnDefocusV": 14000.0,
    "rlnDefocusAngle": 30.0,
    "rlnAngleRot": 10.0,
    "rlnAngleTilt": 20.0,
    "rlnAnglePsi": 40.0,
    "rlnOriginXAngst": 3.0,
    "rlnOriginYAngst": -1.0,
}


@pytest.fixture
def write_stack(tmp_path):
    """Write images (by default noise) under `tmp_path`, and return them."""
    rng = np.random.default_rng(0)

    def write(name="a.mrcs", images=None, count=3, box=8, pixel_size=0.0):
        images = rng.normal(size=(count, box, box)).astype(np.float32) if images is None else images
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with mrcfile.new_mmap(tmp_path / name, images.shape, overwrite=True) as mrc:
            mrc.set_data(np.zeros_like(images))
            mrc.data[...] = images
            mrc.voxel_size = pixel_size
        return images

    return write


@pytest.fixture
def write_star(tmp_path):
    """Write a RELION 3.1 file with `starfile`. Keywords replace the particles' columns, and None drops one."""

    def write(name="particles.star", optics=None, **columns):
        tables = {"optics": OPTICS | (optics or {}), "particles": PARTICLES | columns}
        blocks = {
            block: pd.DataFrame({key: values for key, values in table.items() if values is not None})
            for block, table in tables.items()
        }
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        starfile.write(blocks, tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def write_cs(tmp_path):
    """Write a dict of fields as a cryoSPARC table."""

    def write(name, fields):
        arrays = {key: np.asarray(values) for key, values in fields.items()}
        records = np.zeros(len(arrays["uid"]), [(key, array.dtype, array.shape[1:]) for key, array in arrays.items()])
        for key, array in arrays.items():
            records[key] = array
        with (tmp_path / name).open("wb") as file:
            np.lib.format.write_array(file, records, version=(2, 0))
        return tmp_path / name

    return write
