"""Whatever happens to a file's bytes, its reader gives a result or an `InputError` that names it."""

import pickle
import warnings

import mrcfile
import numpy as np
import pytest
import scipy.io
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from mri_files import coil_images, dicom_slices, phantom, to_kspace, write_fastmri, write_nifti
from PIL import Image

from nuvit_hf.classify.recipe import ClassificationRecipe
from nuvit_hf.io import InputError, read_particles
from nuvit_hf.io.images import read_image
from nuvit_hf.io.indices import read_indices
from nuvit_hf.io.kspace import read_kspace
from nuvit_hf.io.latents import read_latents
from nuvit_hf.io.maps import read_map
from nuvit_hf.io.particles.cryodrgn import read_poses
from nuvit_hf.io.scans import read_scan
from nuvit_hf.io.tables import read_table
from nuvit_hf.simulate.particles.structures import read_atoms
from nuvit_hf.train.recipe import read_recipe

HEAD = phantom((4, 16, 16))
KSPACE = to_kspace(coil_images(HEAD[:1]))
STAR = "data_\nloop_\n_rlnImageName\n_rlnDefocusU\n_rlnAngleRot\n_rlnAngleTilt\n_rlnAnglePsi\n1@a.mrcs 9e3 1 2 3\n"
ATOM = "ATOM      1  CA  ALA A   1      11.104   6.134  -6.504  1.00  0.00           C\n"
CS = np.array([(7, 0, b"a.mrcs")], [("uid", "u8"), ("blob/idx", "u4"), ("blob/path", "S8")])


def array(values):
    def write(path):
        with path.open("wb") as file:
            np.save(file, values)

    return write


def text(content):
    return lambda path: path.write_text(content)


def picture(path):
    Image.fromarray((HEAD[0] / 5).astype(np.uint8)).save(path)


FORMATS = {
    "image.png": (picture, read_image),
    "image.jpg": (picture, read_image),
    "image.tif": (lambda path: tifffile.imwrite(path, HEAD[0]), read_image),
    "image.npy": (array(HEAD[0]), read_image),
    "image.mrc": (lambda path: mrcfile.write(path, HEAD[0]), read_image),
    "map.mrc": (lambda path: mrcfile.write(path, HEAD, voxel_size=2), read_map),
    "stack.mrcs": (lambda path: mrcfile.write(path, HEAD), lambda path: read_particles(path).read_images([0])),
    "particles.star": (text(STAR), read_particles),
    "particles.cs": (array(CS), read_particles),
    "poses.pkl": (lambda path: path.write_bytes(pickle.dumps((np.eye(3)[None], np.zeros((1, 2))))), read_poses),
    "indices.npy": (array(np.arange(3)), lambda path: read_indices(path, 9)),
    "indices.txt": (text("index\n1\n5\n"), lambda path: read_indices(path, 9)),
    "latents.npy": (array(np.ones((3, 2))), lambda path: read_latents(path, 2)),
    "latents.txt": (text("0.5 -1\n2 3\n"), lambda path: read_latents(path, 2)),
    "model.pdb": (text(ATOM), read_atoms),
    "scan.nii": (lambda path: write_nifti(path, HEAD), read_scan),
    "scan.dcm": (lambda path: dicom_slices(HEAD)[0].save_as(path, enforce_file_format=True), read_scan),
    "kspace.npy": (array(KSPACE[0, 0]), read_kspace),
    "kspace.mat": (lambda path: scipy.io.savemat(path, {"data": KSPACE[0, 0]}), read_kspace),
    "kspace.h5": (lambda path: write_fastmri(path, KSPACE), read_kspace),
    "table.csv": (text("path,label\na.png,cat\n"), read_table),
    "recipe.yaml": (text("training:\n  epochs: 3\n"), lambda path: read_recipe(path, ClassificationRecipe)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_file_gives_a_result_or_an_error_that_names_it(name, tmp_path):
    (write, read), path = FORMATS[name], tmp_path / name
    write(path)
    read(path)
    whole = path.read_bytes()
    changes = st.dictionaries(st.integers(0, min(len(whole), 400) - 1), st.integers(0, 255), max_size=3)

    @settings(max_examples=60)
    @given(changes, st.none() | st.integers(0, len(whole)))
    def check(changes, length):
        path.unlink()  # an earlier result may still map the file
        path.write_bytes(bytes(changes.get(place, byte) for place, byte in enumerate(whole[:length])))
        try:
            with warnings.catch_warnings(action="ignore"):
                read(path)
        except InputError as error:
            assert name in str(error)

    check()
