"""Small files whose headers claim far too much, read with little memory to spare."""

import resource
import struct
import sys
import zlib
from io import BytesIO
from pathlib import Path

import h5py
import mrcfile
import nibabel
import numpy as np
import pytest
import tifffile
from mri_files import dicom_slices, phantom, save_dicom
from PIL import Image

from nuvit_hf.io import InputError
from nuvit_hf.workflows import inspect

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on address space")


def array_header(path, dtype, shape):
    with path.open("wb") as file:
        header = {"descr": np.lib.format.dtype_to_descr(np.dtype(dtype)), "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(bytes(64))


def mrc(path, shape):
    mrcfile.write(path, np.zeros((2, 4, 4), np.float32))
    with path.open("r+b") as file:
        file.write(struct.pack("<3i", *shape))


def png(path):
    Image.new("L", (4, 4)).save(stream := BytesIO(), "PNG")
    data = bytearray(stream.getvalue())
    data[16:24] = struct.pack(">2I", 90_000, 90_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)


def tiff(path):
    tifffile.imwrite(path, np.zeros((4, 4), np.float32), compression="zlib", metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[tag].overwrite(60_000)


def nifti(path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((3000, 3000, 3000))
    path.write_bytes(header.binaryblock + bytes(100))


def dicom(path):
    slices = dicom_slices(phantom())
    for dataset in slices:
        dataset.Rows = dataset.Columns = 60_000
    save_dicom(path, slices)


def fastmri(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("kspace", (500, 32, 4000, 4000), np.complex64, chunks=(1, 1, 64, 64))


def bart(path):
    path.with_suffix(".hdr").write_text("# Dimensions\n40000 40000 1 32\n")
    path.write_bytes(bytes(64))


WRITERS = {
    "image.png": png,
    "image.tif": tiff,
    "image.npy": lambda path: array_header(path, "f4", (90_000, 90_000)),
    "image.mrc": lambda path: mrc(path, (90_000, 90_000, 1)),
    "map.mrc": lambda path: mrc(path, (4000, 4000, 4000)),
    "stack.mrcs": lambda path: mrc(path, (256, 256, 2 * 10**9)),
    "particles.cs": lambda path: array_header(path, [("uid", "u8"), ("blob/idx", "u4")], (10**10,)),
    "scan.nii": nifti,
    "series": dicom,
    "kspace.h5": fastmri,
    "kspace.cfl": bart,
    "kspace.npy": lambda path: array_header(path, "c8", (32, 40_000, 40_000)),
}


@pytest.fixture
def little_memory():
    before = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("name", WRITERS)
def test_a_header_that_claims_too_much_is_refused_without_allocating(name, tmp_path, little_memory):
    WRITERS[name](tmp_path / name)
    with pytest.raises(InputError, match=Path(name).stem) as refusal:
        inspect(tmp_path / name, tmp_path / "picture.png")
    error = refusal.value
    while error is not None:
        assert not isinstance(error, MemoryError) and "allocate" not in str(error)
        error = error.__cause__ or error.__context__


def sparse_array(path, dtype, shape):
    np.lib.format.open_memmap(path, "w+", dtype, shape)


def sparse_tiff(path, dtype, shape):
    tifffile.imwrite(path, shape=shape, dtype=dtype)


def sparse_bart(path, dtype, shape):
    path.with_suffix(".hdr").write_text(f"# Dimensions\n{shape[0]} {shape[1]}\n")
    np.memmap(path, dtype, "w+", shape=shape)


@pytest.mark.parametrize(
    ("name", "write", "dtype", "side", "refusal", "message"),
    [
        ("a.npy", sparse_array, "u1", 32_000, InputError, "over the limit"),
        ("a.tif", sparse_tiff, "u1", 32_000, InputError, "over the limit"),
        ("a.npy", sparse_array, "f4", 16_000, MemoryError, "too big for"),
        ("a.tif", sparse_tiff, "f4", 16_000, MemoryError, "too big for"),
        ("a.npy", sparse_array, "c8", 11_000, MemoryError, "too big for"),
        ("a.cfl", sparse_bart, "c8", 11_000, MemoryError, "too big for"),
    ],
)
def test_a_whole_file_of_a_gigabyte_is_not_called_damaged(
    name, write, dtype, side, refusal, message, request, tmp_path
):
    write(tmp_path / name, dtype, (side, side))
    request.getfixturevalue("little_memory")
    with pytest.raises(refusal, match=f"{name} .*{message}"):
        inspect(tmp_path / name, tmp_path / "picture.png")
