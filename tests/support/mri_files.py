"""Writers of small made-up MRI files, through each format's own library. They share no code with the readers.

Volumes are `(Z, Y, X)` as in `Scan`: towards the head, the back and the patient's left.
"""

from pathlib import Path

import h5py
import ismrmrd
import nibabel as nib
import numpy as np
import pydicom
from pydicom import uid

PATIENT = {"PatientName": "Secret^Sam", "PatientID": "SECRET-123", "PatientBirthDate": "19470311"}
# For each plane: the axes of a volume that become (slice, row, column), and the direction of each in DICOM's LPS.
_PLANES = {"axial": ((0, 1, 2), (1, 1, 1)), "coronal": ((1, 0, 2), (1, -1, 1)), "sagittal": ((2, 0, 1), (1, -1, 1))}


def phantom(shape=(6, 20, 16), seed=0):
    """Return a lopsided head of whole numbers up to about 1,000, whose blobs move from slice to slice."""
    rng = np.random.default_rng(seed)
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
    volume = 300.0 * ((y / 0.85) ** 2 + (x / 0.7) ** 2 + (z / 2) ** 2 < 1)
    for centre_y, centre_x, drift_y, drift_x in rng.uniform(-0.35, 0.35, (4, 4)):
        volume += 170 * (np.hypot(y - centre_y - drift_y * z, x - centre_x - drift_x * z) < 0.22)
    return (volume * (1 + 0.1 * z + 0.05 * y - 0.03 * x)).round().astype(np.float32)


def coil_images(volume, coils=4):
    """Return `(slices, coils, H, W)` complex images, whose root sum of squares is `volume`."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in volume.shape[-2:]), indexing="ij")
    angles = (2 * np.pi * np.arange(coils) / coils + 0.3)[:, None, None]
    towards = y * np.sin(angles) + x * np.cos(angles)
    maps = np.exp(towards + 1j * (angles + 0.8 * towards))
    return volume[:, None] * maps / np.linalg.norm(maps, axis=0)


def to_kspace(images, axes=(-2, -1)):
    """Return the centred, unnormalised Fourier transform."""
    return np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(images, axes), axes=axes), axes).astype(np.complex64)


def write_nifti(path, volume, spacing_mm=(3.0, 1.5, 1.0)):
    """Write a volume with its axes stored to the right, the front and the head."""
    nib.save(nib.Nifti1Image(volume.T[::-1, ::-1], np.diag([*spacing_mm[::-1], 1])), path)
    return Path(path)


def dicom_slices(volume, spacing_mm=(3.0, 1.5, 1.0), plane="axial", **tags):
    """Return one series as 16-bit datasets, numbered against their order in space. `tags` go into each."""
    axes, signs = _PLANES[plane]
    stored = volume.transpose(axes)[:, :: signs[1]]
    normal, down, across = (np.eye(3)[2 - axis] * sign for axis, sign in zip(axes, signs, strict=True))
    series, datasets = uid.generate_uid(), []
    for index, pixels in enumerate(stored):
        dataset = pydicom.Dataset()
        dataset.set_pixel_data(pixels.astype(np.int16), "MONOCHROME2", 16)
        dataset.SOPClassUID, dataset.Modality, dataset.SeriesInstanceUID = uid.MRImageStorage, "MR", series
        dataset.ImageType = ["ORIGINAL", "PRIMARY", "M", "ND"]
        dataset.InstanceNumber = len(stored) - index
        dataset.ImageOrientationPatient = [*across, *down]
        dataset.ImagePositionPatient = (normal * spacing_mm[axes[0]] * index - 7).round(4).tolist()
        dataset.SliceThickness = spacing_mm[axes[0]]
        dataset.PixelSpacing = [spacing_mm[axes[1]], spacing_mm[axes[2]]]
        dataset.update(PATIENT | tags)
        datasets.append(dataset)
    return datasets


def save_dicom(folder, datasets, name="IM{}"):
    """Save datasets in a folder, under names that are not in the slices' order."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for number, dataset in zip(np.random.default_rng(0).permutation(len(datasets)), datasets, strict=True):
        dataset.save_as(folder / name.format(number), enforce_file_format=True)
    return folder


def write_dicom_series(folder, volume, spacing_mm=(3.0, 1.5, 1.0), plane="axial", **tags):
    """Write a file for each slice, without extensions and with `PATIENT` in the headers."""
    return save_dicom(folder, dicom_slices(volume, spacing_mm, plane, **tags))


def write_analyze(path, stored, zooms):
    """Write an array as OASIS does: big-endian int16, with a fourth axis of size 1 and no orientation."""
    header = nib.AnalyzeHeader(endianness=">")
    header.set_data_dtype(">i2")
    image = nib.AnalyzeImage(stored[..., None].astype(">i2"), None, header)
    image.header.set_zooms((*zooms, 1))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return Path(path)


def write_oasis(folder, ratings=("", "0", "0.5", "1", "0", "2"), shape=(16, 20, 16), discs=2):
    """Write a subject for each rating, and a second visit of the first. A dark centre grows with the rating."""
    folder = Path(folder)
    visits = [(number, 1, rating) for number, rating in enumerate(ratings, 1)] + [(1, 2, "")]
    radius = np.linalg.norm(np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij"), axis=0)
    lines = ["ID,M/F,Hand,Age,Educ,SES,MMSE,CDR,eTIV,nWBV,ASF,Delay"]
    for number, visit, rating in sorted(visits):
        name = f"OAS1_{number:04}_MR{visit}"
        session = folder / f"disc{(number - 1) * discs // len(ratings) + 1}" / name
        volume = phantom(shape, seed=number) * (radius > 0.15 + 0.25 * float(rating or 0))
        atlas = f"{name}_mpr_n{3 + number % 2}_anon_111_t88"
        for stem in f"PROCESSED/MPRAGE/T88_111/{atlas}_masked_gfc", f"FSL_SEG/{atlas}_masked_gfc_fseg":
            write_analyze(session / f"{stem}.img", volume.T[:, ::-1], (1, 1, 1))
        write_analyze(session / f"RAW/{name}_mpr-1_anon.img", volume.transpose(1, 0, 2)[::-1], (1, 1, 1.25))
        lines.append(f"{name},F,R,{74 if rating else 25},2,3,29,{rating},1344,0.743,1.306,N/A")
    (folder / "oasis_cross-sectional.csv").write_text("\n".join(lines) + "\n")
    return folder


def ismrmrd_header(encoded, recon=None, lines=None, trajectory="cartesian", recon_fov=None):
    """Return the XML for matrices of (x, y, z), with 1 mm voxels unless `recon_fov` differs from `recon`.

    `lines` is the (maximum, centre) of the first phase-encoding step.
    """
    xsd = ismrmrd.xsd

    def space(size, fov):
        return xsd.encodingSpaceType(
            matrixSize=xsd.matrixSizeType(**dict(zip("xyz", size, strict=True))),
            fieldOfView_mm=xsd.fieldOfViewMm(**dict(zip("xyz", fov, strict=True))),
        )

    maximum, centre = lines or (encoded[1] - 1, encoded[1] // 2)
    encoding = xsd.encodingType(
        encodedSpace=space(encoded, encoded),
        reconSpace=space(recon or encoded, recon_fov or recon or encoded),
        trajectory=xsd.trajectoryType(trajectory),
        encodingLimits=xsd.encodingLimitsType(
            kspace_encoding_step_1=xsd.limitType(minimum=0, maximum=maximum, center=centre),
            kspace_encoding_step_2=xsd.limitType(minimum=0, maximum=encoded[2] - 1, center=encoded[2] // 2),
        ),
    )
    conditions = xsd.experimentalConditionsType(H1resonanceFrequency_Hz=63_500_000)
    return xsd.ToXML(xsd.ismrmrdHeader(experimentalConditions=conditions, encoding=[encoding]))


def write_fastmri(path, kspace, crop=None, mask=None, lines=None):
    """Write `(slices, coils, H, W)` or `(slices, H, W)`: with a `(W,)` mask as a test file, else with a target."""
    height, width = kspace.shape[-2:]
    crop = crop or (height, width)
    with h5py.File(path, "w") as file:
        file["kspace"] = (kspace if mask is None else kspace * mask).astype(np.complex64)
        file["ismrmrd_header"] = ismrmrd_header((height, width, 1), (*crop, 1), lines).encode()
        file.attrs.update(acquisition="AXT2", patient_id=PATIENT["PatientID"])
        if mask is None:
            file["reconstruction_rss"] = np.zeros((len(kspace), *crop), np.float32)
        else:
            file["mask"] = mask
    return Path(path)


def readout(data, trajectory=None, flags=(), counters=None, **fields):
    """Return an acquisition of `(coils, samples)`, with k = 0 in the middle unless `center_sample` is given."""
    fields = {"center_sample": data.shape[-1] // 2} | fields
    trajectory = None if trajectory is None else trajectory.astype(np.float32)
    acquisition = ismrmrd.Acquisition.from_array(data.astype(np.complex64), trajectory, **fields)
    for flag in flags:
        acquisition.set_flag(flag)
    for name, value in (counters or {}).items():
        setattr(acquisition.idx, name, value)
    return acquisition


def save_ismrmrd(path, header, readouts, group="dataset"):
    with ismrmrd.File(str(path), "w") as file:
        file[group].header = ismrmrd.xsd.CreateFromDocument(header)
        file[group].acquisitions = readouts
    return Path(path)


def write_ismrmrd(path, kspace, crop=None):
    """Write Cartesian `(slices, coils, H, W)` with the readout along H, after a noise measurement."""
    slices, coils, height, width = kspace.shape
    readouts = [readout(np.full((coils, 7), 1e6), flags=[ismrmrd.ACQ_IS_NOISE_MEASUREMENT])]
    for line, index in np.ndindex(width, slices):
        readouts.append(readout(kspace[index, ..., line], counters={"slice": index, "kspace_encode_step_1": line}))
    return save_ismrmrd(path, ismrmrd_header((height, width, 1), crop and (*crop, 1)), readouts)


def write_cfl(path, array):
    """Write an array in BART's axis order as `path` and its .hdr."""
    path = Path(path)
    sizes = " ".join(map(str, array.shape + (1,) * (16 - array.ndim)))
    path.with_suffix(".hdr").write_text(f"# Dimensions\n{sizes} \n# Command\nphantom -k\n# Creator\nBART v0.9.00\n")
    path.write_bytes(array.astype("<c8").tobytes(order="F"))
    return path
