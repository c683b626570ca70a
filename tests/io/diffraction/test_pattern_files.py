"""Frames from files that other libraries wrote."""

import fabio
import h5py
import hdf5plugin
import mrcfile
import numpy as np
import pytest
import tifffile

from nuvit_hf.classify.loading import load_unlabelled
from nuvit_hf.io import InputError
from nuvit_hf.io.diffraction import parse_centre, read_diffraction

FRAMES = np.random.default_rng(0).poisson(20, (6, 24, 32)).astype(np.uint16)


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name.replace("__", "/")] = array


def write_eiger(path, mask=None):
    with h5py.File(path, "w") as master:
        for number, part in enumerate(np.split(FRAMES, [4]), 1):
            with h5py.File(path.with_name(name := f"run_data_{number:06d}.h5"), "w") as file:
                file.create_dataset("entry/data/data", data=part, chunks=(1, 24, 32), **hdf5plugin.Bitshuffle())
            master[f"entry/data/data_{number:06d}"] = h5py.ExternalLink(name, "/entry/data/data")
        master["entry/instrument/detector/detectorSpecific/pixel_mask"] = np.zeros((24, 32)) if mask is None else mask


def write_virtual(path):
    write_hdf5(path.with_name("part.h5"), frames=FRAMES)
    layout = h5py.VirtualLayout(FRAMES.shape, FRAMES.dtype)
    layout[:] = h5py.VirtualSource("part.h5", "frames", FRAMES.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("entry/data/data", layout)


def write_nexus(path):
    write_hdf5(path, scan__plot__counts=FRAMES, scan__plot__errors=FRAMES + 1)
    with h5py.File(path, "a") as file:
        file["scan/plot"].attrs["signal"] = "counts"


def write_pages(path):
    for frame in FRAMES:
        tifffile.imwrite(path, frame, append=True, compression="zlib")


def write_edf(path):
    image = fabio.edfimage.EdfImage(data=FRAMES[0])
    for frame in FRAMES[1:]:
        image.append_frame(data=frame)
    image.write(str(path))


WRITERS = {
    "a.npy": lambda path: np.save(path, FRAMES),
    "scan.npy": lambda path: np.save(path, FRAMES.reshape(2, 3, 24, 32)),
    "a.mrc": lambda path: mrcfile.write(path, FRAMES),
    "a.MRCS": lambda path: mrcfile.write(path, FRAMES),
    "a.tif": lambda path: tifffile.imwrite(path, FRAMES, byteorder=">"),
    "imagej.tif": lambda path: tifffile.imwrite(path, FRAMES, imagej=True, truncate=True),
    "pages.tiff": write_pages,
    "a.edf": write_edf,
    "scan.h5": lambda path: write_hdf5(path, cube=FRAMES.reshape(2, 3, 24, 32), mean=FRAMES[0], dark=FRAMES),
    "run_master.h5": write_eiger,
    "virtual.nxs": write_virtual,
    "a.nxs": write_nexus,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_frame_of_a_stack_is_read_once(name, tmp_path):
    WRITERS[name](tmp_path / name)
    (source,) = load_unlabelled([tmp_path], diffraction=True)
    np.testing.assert_array_equal([x.counts for x in source.patterns(np.arange(len(source)))], FRAMES)
    with pytest.raises(InputError, match=f"{name} has no frame 6. Its frames count from 0 to 5"):
        read_diffraction(tmp_path / name, 6)
    with pytest.raises(InputError, match="holds 6 frames"):
        read_diffraction(tmp_path / name)


def test_a_pilatus_file_keeps_its_negative_marks(tmp_path):
    counts = np.where(FRAMES[0] > 26, -2, FRAMES[0].astype(np.int32))
    fabio.cbfimage.CbfImage(data=counts).write(str(tmp_path / "a.cbf"))
    np.testing.assert_array_equal(read_diffraction(tmp_path / "a.cbf").measured(), FRAMES[0] <= 26)


def test_a_master_files_mask_is_applied(tmp_path):
    write_eiger(tmp_path / "run_master.h5", 4 * (FRAMES[0] > 26))
    np.testing.assert_array_equal(read_diffraction(tmp_path / "run_master.h5", 5).measured(), FRAMES[0] <= 26)


@pytest.mark.parametrize(("name", "part"), [("run_master.h5", "run_data_000002.h5"), ("virtual.nxs", "part.h5")])
def test_a_missing_part_is_not_skipped(name, part, tmp_path):
    WRITERS[name](tmp_path / name)
    (tmp_path / part).unlink()
    with pytest.raises(InputError, match=f"{part}, which is missing"):
        read_diffraction(tmp_path / name, 0)


@pytest.mark.parametrize("name", ["a.npy", "a.mrc", "a.tif", "a.edf", "a.nxs"])
def test_a_file_that_is_cut_short_is_refused(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 99])
    with pytest.raises(InputError, match=name):
        load_unlabelled([path], diffraction=True)


def test_several_arrays_need_a_variable(tmp_path):
    write_hdf5(tmp_path / "a.h5", left=FRAMES, right=FRAMES[::-1])
    with pytest.raises(InputError, match="left, right. Pass --variable"):
        read_diffraction(tmp_path / "a.h5", 0)
    np.testing.assert_array_equal(read_diffraction(tmp_path / "a.h5", 0, "/right").counts, FRAMES[-1])


@pytest.mark.parametrize("text", ["12.5,3", "12.5 3", "(12.5, 3)", "12,5;3", (12.5, 3)])
def test_a_centre_as_people_type_it(text):
    assert parse_centre("a", text) == (12.5, 3)
