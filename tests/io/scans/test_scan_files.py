import shutil
import traceback
from pathlib import Path

import imagecodecs
import nibabel as nib
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mri_files import (
    dicom_slices,
    phantom,
    save_dicom,
    write_analyze,
    write_cfl,
    write_dicom_series,
    write_nifti,
    write_oasis,
)
from pydicom import uid
from scipy.spatial.transform import Rotation

from nuvit_hf.io import InputError
from nuvit_hf.io.scans import holds_scan, read_patient, read_scan, scan_files
from nuvit_hf.io.scans.dicom_frames import read_pixels

VOLUME, SPACING = phantom((5, 8, 7)), (3.0, 1.5, 1.0)


def assert_reads(path, voxels=VOLUME, spacing=SPACING):
    assert holds_scan(path)
    scan = read_scan(path)
    assert scan.voxels.dtype == np.float32
    np.testing.assert_allclose(scan.voxels, voxels, atol=1e-3)
    assert scan.spacing_mm == (spacing and pytest.approx(spacing, rel=1e-4))


def item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return [dataset]


@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([1, -1])] * 3), st.floats(-25, 25))
def test_nifti_in_any_axis_order_and_tilt(tmp_path_factory, order, signs, degrees):
    directions = np.array([[0, 0, 1], [0, -1, 0], [-1, 0, 0]]) * np.array(SPACING)[:, None]  # of Z, Y and X in RAS
    stored = VOLUME.transpose(order)[:: signs[0], :: signs[1], :: signs[2]]
    steps = Rotation.from_rotvec(np.array([0.6, 0, 0.8]) * degrees, degrees=True).apply(directions[order])
    path = tmp_path_factory.getbasetemp() / "any.nii"
    nib.save(nib.Nifti1Image(stored, nib.affines.from_matvec(steps.T * signs)), path)
    assert_reads(path)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (nib.Nifti1Image, "a.nii.gz"),
        (nib.Nifti2Image, "a.nii"),
        (nib.Nifti1Pair, "a.hdr"),
        (nib.Nifti1Pair, "a.img.gz"),
    ],
)
def test_nifti_kinds_with_scaling_metres_and_capitals(tmp_path, kind, name):
    image = kind(VOLUME.T[..., None, None].astype(np.int16), np.diag([-0.001, -0.0015, 0.003, 1]))
    image.header.set_xyzt_units("meter", "sec")
    image.header.set_slope_inter(2, -5)
    nib.save(image, tmp_path / name)
    path = (tmp_path / name).rename(tmp_path / name.upper())
    assert_reads(path, 2 * VOLUME - 5)
    assert set(scan_files(path)) == set(tmp_path.iterdir())


def test_masked_and_complex_voxels(tmp_path):
    assert_reads(write_nifti(tmp_path / "a.nii", np.where(VOLUME, VOLUME, np.nan)))
    assert_reads(write_nifti(tmp_path / "b.nii", VOLUME * np.exp(2j)))


def test_oasis_raw_and_atlas_scans_agree(tmp_path):
    session = write_oasis(tmp_path, ratings=["0"]) / "disc1/OAS1_0001_MR1"
    atlas = read_scan(next(session.glob("PROCESSED/*/*/*.hdr"))).voxels
    np.testing.assert_array_equal(atlas[0], phantom((16, 20, 16), seed=1)[0])
    assert_reads(next(session.glob("RAW/*.img")), atlas, (1, 1, 1.25))


def test_analyze_follows_its_orient_field_or_spms_matrix(tmp_path):
    image = nib.AnalyzeImage(VOLUME.transpose(2, 0, 1)[..., ::-1], None)
    image.header.set_zooms((1, 3, 1.5))
    image.header["orient"] = b"\1"
    nib.save(image, tmp_path / "coronal.img")
    assert_reads(tmp_path / "coronal.img")
    nib.save(nib.Spm2AnalyzeImage(VOLUME.T, np.diag([-1, -1.5, 3, 1])), tmp_path / "spm.img")
    assert_reads(tmp_path / "spm.hdr")
    assert tmp_path / "spm.mat" in scan_files(tmp_path / "spm.img")


def test_other_files_are_not_scans(tmp_path):
    write_cfl(tmp_path / "k.cfl", VOLUME)
    (tmp_path / "README").write_text("text")
    assert not any(map(holds_scan, [tmp_path, *tmp_path.iterdir(), tmp_path / "absent"]))


def test_bad_volumes_name_the_cause(tmp_path):
    nib.save(nib.Nifti1Image(np.ones((3, 3, 3, 4)), np.eye(4)), tmp_path / "series.nii")
    write_analyze(tmp_path / "half.img", VOLUME, SPACING).unlink()
    (tmp_path / "text.nii").write_text("version https://git-lfs")
    cut = write_nifti(tmp_path / "cut.nii.gz", phantom())
    cut.write_bytes(cut.read_bytes()[:-200])
    for name, side in ("huge.nii", 30000), ("short.nii", 1000):
        header = nib.Nifti1Header()
        header.set_data_shape((side,) * 3)
        (tmp_path / name).write_bytes(header.binaryblock + bytes(4))
    causes = {
        "series.nii": "4 volumes",
        "half.hdr": "half.img is missing",
        "text.nii": "cannot be read",
        "cut.nii.gz": "cannot be read",
        "huge.nii": "over the limit",
        "short.nii": "too short",
        "absent.nii": "no such file",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_scan(tmp_path / name)


@pytest.mark.parametrize("plane", ["axial", "coronal", "sagittal"])
def test_dicom_planes(tmp_path, plane):
    assert_reads(write_dicom_series(tmp_path, VOLUME, plane=plane))


def test_dicom_rescales_each_slice_and_then_inverts(tmp_path):
    slices = dicom_slices(VOLUME, PhotometricInterpretation="MONOCHROME1")
    for n, dataset in enumerate(slices):
        dataset.RescaleSlope, dataset.RescaleIntercept = n + 1, -n
    values = VOLUME * np.arange(1, 6)[:, None, None] - np.arange(5)[:, None, None]
    assert_reads(save_dicom(tmp_path, slices), values.max() - values)


def test_what_lies_beside_a_series_is_left_out(tmp_path):
    files = set(write_dicom_series(tmp_path, VOLUME).iterdir())
    save_dicom(tmp_path, dicom_slices(-VOLUME, ImageType=["ORIGINAL", "PRIMARY", "P"]), "phase{}.dcm")
    for plane in "axial", "coronal", "sagittal":
        save_dicom(tmp_path, dicom_slices(VOLUME[:2, :2, :2], plane=plane, SeriesInstanceUID="1.2"), plane + "{}")
    shutil.copy(tmp_path / "IM1", tmp_path / "IM1 copy")
    for name in "notes.txt", "._IM1.dcm", "DICOMDIR":
        (tmp_path / name).write_text("not an image")
    assert_reads(tmp_path)
    assert set(scan_files(tmp_path)) == files


def test_enhanced_multi_frame_dicom(tmp_path):
    order, dataset = [3, 0, 4, 1, 2], dicom_slices(VOLUME)[0]
    dataset.set_pixel_data(VOLUME[order].astype(np.int16), "MONOCHROME2", 16)
    dataset.SharedFunctionalGroupsSequence = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=dataset.ImageOrientationPatient),
        PixelMeasuresSequence=item(PixelSpacing=dataset.PixelSpacing),
    )
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=[0, 0, 3 * z]),
            PixelValueTransformationSequence=item(RescaleSlope=2, RescaleIntercept=z),
        )[0]
        for z in order
    ]
    del dataset.ImageOrientationPatient, dataset.ImagePositionPatient, dataset.PixelSpacing
    assert_reads(save_dicom(tmp_path, [dataset]) / "IM0", 2 * VOLUME + np.arange(5)[:, None, None])


def test_dicom_without_preamble_or_geometry_is_a_stack_in_numbered_order(tmp_path):
    for n, dataset in enumerate(dicom_slices(VOLUME)):
        del dataset.ImagePositionPatient, dataset.file_meta
        dataset.save_as(tmp_path / str(n), implicit_vr=True)
    assert_reads(tmp_path, VOLUME[::-1], None)


def test_slabs_at_several_angles_are_a_stack(tmp_path):
    slices = dicom_slices(VOLUME)
    for dataset in slices[3:]:
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 0.96, 0.28]
        dataset.ImagePositionPatient[2] += 30
    assert_reads(save_dicom(tmp_path, slices), spacing=None)


def test_signed_lossless_jpeg(tmp_path):
    slices = dicom_slices(VOLUME - 100, BitsStored=12, HighBit=11)
    for dataset, pixels in zip(slices, (VOLUME - 100).astype(np.int16), strict=True):
        stream = imagecodecs.jpeg8_encode(pixels.view(np.uint16) & 0xFFF, lossless=True, bitspersample=12)
        dataset.PixelData = pydicom.encaps.encapsulate([bytes(stream)])
        dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
    assert_reads(save_dicom(tmp_path, slices), VOLUME - 100)


@pytest.mark.parametrize("syntax", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"])
def test_pydicoms_real_slice_in_each_transfer_syntax(syntax):
    folder = Path(pydicom.__file__).parent / "data/test_files"
    plain = pydicom.dcmread(folder / "MR_small.dcm").pixel_array
    assert_reads(folder / f"MR_small_{syntax}.dcm", plain[None], (0.8, 0.3125, 0.3125))


@pytest.mark.parametrize(
    "name",
    [
        "SC_jpeg_no_color_transform",  # RGB in a JPEG, which a decoder left to itself takes for YCbCr
        "SC_rgb_jpeg",
        "SC_rgb_jpeg_app14_dcmd",
        "SC_rgb_dcmtk_+eb+cr",
        "SC_rgb_dcmtk_+eb+cy+s2",
        "SC_rgb_small_odd_big_endian",
        "SC_ybr_full_422_uncompressed",
        "SC_rgb_rle_2frame",
        "examples_jpeg2k",
        "examples_palette",
        "examples_ybr_color",
        "image_dfl",
    ],
)
def test_colours_are_those_that_pydicom_gives_with_pillow(name):
    path = Path(pydicom.__file__).parent / f"data/test_files/{name}.dcm"
    dataset = pydicom.dcmread(path)
    shown = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        shown = pydicom.pixels.apply_color_lut(shown, dataset)
    found = read_pixels(path)
    np.testing.assert_allclose(found, shown.reshape(*found.shape, -1).mean(-1), atol=1)


def test_each_slice_is_parsed_once_until_it_changes(tmp_path, monkeypatch):
    write_dicom_series(tmp_path, VOLUME)
    parsed, parse = [], pydicom.dcmread
    monkeypatch.setattr(pydicom, "dcmread", lambda path, **options: parsed.append(path) or parse(path, **options))
    read_patient(tmp_path)
    files = scan_files(tmp_path)
    assert_reads(tmp_path)
    assert sorted(parsed) == sorted(files)
    assert_reads(write_dicom_series(tmp_path, VOLUME, RescaleSlope=2.5), 2.5 * VOLUME)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s[:2] + s[3:], "step of 6 mm after slice 2"),
        (lambda s: s + dicom_slices(VOLUME), "2 DICOM series"),
        (lambda s: s + dicom_slices(VOLUME, SeriesInstanceUID=s[0].SeriesInstanceUID, EchoTime=9), "2 echoes"),
        (lambda s: s + dicom_slices(VOLUME, SeriesInstanceUID=s[0].SeriesInstanceUID)[:1], "duplicates"),
        (lambda s: dicom_slices(VOLUME, ImageType=["ORIGINAL", "MOSAIC"]), "mosaic"),
        (lambda s: dicom_slices(VOLUME, Rows=60000, Columns=60000), "over the limit"),
        (lambda s: dicom_slices(VOLUME, Rows=9), "cannot be read"),
        (lambda s: [], "no DICOM image"),
    ],
)
def test_bad_series_name_the_cause_and_not_the_patient(tmp_path, change, message):
    slices = dicom_slices(VOLUME)
    with pytest.raises(InputError, match=message) as caught:
        read_scan(save_dicom(tmp_path, change(slices)))
    printed = "".join(traceback.format_exception(caught.value))
    assert not any(secret in printed for secret in ("Secret", "SECRET", "1947", slices[0].SeriesInstanceUID))


def test_a_slice_cut_short_is_not_skipped(tmp_path):
    last = scan_files(write_dicom_series(tmp_path, VOLUME))[-1]
    last.write_bytes(last.read_bytes()[:500])
    with pytest.raises(InputError, match=f"{last.name} cannot be read"):
        read_scan(tmp_path)
