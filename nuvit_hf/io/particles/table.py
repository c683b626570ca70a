"""A set of particles: its metadata in memory, and its images on demand."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from dataclasses import fields as dataclass_fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.particles.aberrations import Aberrations, read_aberrations
from nuvit_hf.io.particles.columns import Columns, row_error
from nuvit_hf.io.particles.stacks import Layout, Stacks
from nuvit_hf.models.particle_data import CTF_FIELDS, MIN_DEFOCUS_ANGSTROM, SAME_SPAN, VALID_RANGES

if TYPE_CHECKING:
    import torch

Block = tuple[np.ndarray, np.ndarray]  # `(m,)` places among the rows that were asked for, and their `(m, D, D)` images
Need = Literal["poses", "shifts", "ctf", "pixel_size"]
REQUIRED_FIELDS = {
    "poses": ("rotations",),
    "shifts": ("shifts",),
    "ctf": (*CTF_FIELDS, "pixel_size"),
    "pixel_size": ("pixel_size",),
}
OPTIONAL_FIELDS = {
    "poses": ("shifts",),
    "ctf": ("phase_shift", "ctf_bfactor", "ctf_scale", "magnification"),
    "shifts": (),
    "pixel_size": (),
}
MIN_ROWS_FOR_VIEW_CHECK = 100
MICROGRAPH_COLUMNS = ("rlnMicrographName", "location/micrograph_path", "location/micrograph_uid")


@dataclass(frozen=True)
class Origin:
    """What all subsets of a file share.

    Attributes:
        labels, fixes: A field's name in the file, and the advice for a need.
        length: The number of rows in the file.
        shifts_angstrom: The file's `(length, 2)` shifts, if they await a pixel size.
        block: The block of a STAR file that lists the particles.
        passthrough: The passthrough file that was joined to a `.cs` file.
    """

    columns: Columns
    stacks: Stacks
    labels: Mapping[str, str]
    fixes: Mapping[str, str]
    length: int
    shifts_angstrom: np.ndarray | None = None
    block: str = ""
    passthrough: Path | None = None


def _join_copies(places: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """Give rows that share a place or an original the least of their `(N,)` places."""
    groupings, keys = [np.unique(values, return_inverse=True)[1] for values in (originals, places)], places
    while True:
        before = keys
        for groups in groupings:
            least = np.full(len(keys), keys.max())
            np.minimum.at(least, groups, keys)
            keys = least[groups]
        if np.array_equal(keys, before):
            return keys


@dataclass(eq=False, repr=False)
class Particles:
    """N particles. Each array has one entry per particle, and is None when the file does not determine it.

    Attributes:
        rows: Each particle's row in the file, from 0.
        stack_ids: Equal for particles in the same stack.
        image_index: Position in the stack, from 0.
        image_ids: Equal for symmetry-expanded rows that repeat one image, also after signal was subtracted from it.
        rotations: `(N, 3, 3)` matrices R. The image's frequency (kx, ky) is the volume's (kx, ky, 0) · R.
        shifts: `(N, 2)` t = (x, y) in the row's own pixels. Multiplying the spectrum by exp(-2πi k·t) centres it.
        defocus_u, defocus_v: In Å, positive for underfocus.
        defocus_angle, phase_shift: In degrees.
        voltage: In kV.
        spherical_aberration: In mm.
        pixel_size: In Å.
        ctf_bfactor: B in Å², for an envelope exp(-B s² / 4).
        ctf_scale: A factor on the CTF. cryoSPARC's `alignments3D/alpha` is no part of it.
        ctf_phase_flipped: As the file marks it. The commands test the images instead.
        magnification: `(N, 2, 2)` RELION's matrices M. The image's frequency k is truly M · k.
        half_set: 0 or 1, the same for all copies of an image. None unless the file has both halves.
        optics_group: RELION's, or cryoSPARC's `ctf/exp_group_id`.
        sign: cryoSPARC's `blob/sign`, -1 or 1.
        whole: All the particles of the file, if these are a subset.
    """

    source: Origin
    rows: np.ndarray
    stack_ids: np.ndarray
    image_index: np.ndarray
    image_ids: np.ndarray
    rotations: np.ndarray | None = None
    shifts: np.ndarray | None = None
    defocus_u: np.ndarray | None = None
    defocus_v: np.ndarray | None = None
    defocus_angle: np.ndarray | None = None
    voltage: np.ndarray | None = None
    spherical_aberration: np.ndarray | None = None
    amplitude_contrast: np.ndarray | None = None
    phase_shift: np.ndarray | None = None
    pixel_size: np.ndarray | None = None
    box_size: np.ndarray | None = None
    ctf_bfactor: np.ndarray | None = None
    ctf_scale: np.ndarray | None = None
    ctf_premultiplied: np.ndarray | None = None
    ctf_phase_flipped: np.ndarray | None = None
    magnification: np.ndarray | None = None
    half_set: np.ndarray | None = None
    optics_group: np.ndarray | None = None
    sign: np.ndarray | None = None
    whole: "Particles | None" = dataclass_field(default=None, init=False)

    @classmethod
    def from_file(
        cls,
        source: Origin,
        stack_ids: np.ndarray,
        image_index: np.ndarray,
        originals: np.ndarray | None = None,
        /,
        **fields: np.ndarray | None,
    ) -> "Particles":
        """Complete what a format's reader found, by the rules that all formats share.

        `originals` are `(N,)` values that are equal for images that were made from the same one.
        """
        count, places = len(image_index), (stack_ids << 32) + image_index
        keys = places if originals is None else _join_copies(places, originals)
        _, first_copies, image_ids = np.unique(keys, return_index=True, return_inverse=True)
        particles = cls(source, np.arange(count), stack_ids, image_index, image_ids, **fields)
        if (halves := particles.half_set) is not None:
            is_split = (halves.min(), halves.max()) == (0, 1)
            particles.half_set = halves[first_copies][image_ids] if is_split else None
        if particles.phase_shift is None and particles.defocus_u is not None:
            particles.phase_shift = np.zeros(count)
        if particles.box_size is None:
            with suppress(InputError):  # metadata load without the stacks; `check_stacks` says what is wrong
                particles.box_size = np.full(count, particles._layout(0).box_size)
        return particles

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<Particles: {len(self):,} from {self.path}>"

    @property
    def path(self) -> Path:
        return self.source.columns.path

    @property
    def file_length(self) -> int:
        """The number of rows in the whole file, of which these particles may be a subset."""
        return self.source.length

    @cached_property
    def image_path(self) -> np.ndarray:
        """`(N,)` stack paths, as the file writes them."""
        return np.array(self.source.stacks.names, dtype=object)[self.stack_ids]

    @property
    def columns(self) -> list[str]:
        """The file's columns, with those of its optics groups or passthrough file."""
        return self.source.columns.names

    def column(self, name: str) -> np.ndarray:
        """Return any of `columns`, as numbers or text. Letter case and a leading underscore do not matter."""
        values = self.source.columns[name][self.rows]
        if values.dtype.kind == "S":
            return np.strings.decode(values, errors="replace")
        return values.astype(str) if values.dtype == object else values

    def subset(self, rows: ArrayLike) -> "Particles":
        """Return the particles at `rows` (positions or a boolean mask), on the same field of view as these."""
        positions = self._positions(rows)
        values = {field.name: getattr(self, field.name) for field in dataclass_fields(self)}
        subset = replace(
            self, **{name: value[positions] for name, value in values.items() if isinstance(value, np.ndarray)}
        )
        subset.whole = self.whole or self
        subset.field_of_view_angstrom = self.field_of_view_angstrom
        return subset

    def require(self, *needs: Need) -> None:
        """Raise one `InputError` unless every particle has usable values for `needs`.

        "ctf" includes the pixel size. "poses" allows `shifts` to be None, which means centred images.
        """
        missing: dict[str, str] = {}
        for need in needs:
            required = REQUIRED_FIELDS[need]
            if need in ("poses", "shifts") and self.source.shifts_angstrom is not None:
                required = (*(field for field in required if field != "shifts"), "pixel_size")
            for field in required:
                if getattr(self, field) is None:
                    missing.setdefault(self._label(field), self._fix(need, field))
        if missing:
            raise InputError(f"{self.path} lacks {', '.join(missing)}. {' '.join(dict.fromkeys(missing.values()))}")
        for need in needs:
            for field in REQUIRED_FIELDS[need] + OPTIONAL_FIELDS[need]:
                self._check_values(field)
        if "ctf" in needs and self.defocus_u is not None and 0 < np.median(self.defocus_u) < MIN_DEFOCUS_ANGSTROM:
            raise InputError(
                f"{self.path}: {self._label('defocus_u')} looks like µm, not Å. Multiply the defocus by 10,000."
            )
        if "poses" in needs and not self.has_poses:
            raise InputError(
                f"{self.path} gives every particle the same view, as 2D classification does, so it has no 3D poses. "
                f"{self.source.fixes['poses']}"
            )

    @property
    def has_poses(self) -> bool:
        """Whether there are 3D poses. A 2D classification's angles, which all share one view, are none."""
        if self.rotations is None:
            return False
        return len(self) < MIN_ROWS_FOR_VIEW_CHECK or not np.ptp(self.rotations[:, 2], axis=0).max() < 1e-6

    @cached_property
    def micrograph(self) -> np.ndarray | None:
        """`(N,)` names of the micrographs, or None if the file has none."""
        return next((self.column(name).astype(str) for name in MICROGRAPH_COLUMNS if name in self.source.columns), None)

    @cached_property
    def independent_units(self) -> np.ndarray:
        """`(N,)` numbers, equal for rows that share pixels: copies of an image, or segments of one filament."""
        if "filament/filament_uid" in self.source.columns:
            return np.unique(self.column("filament/filament_uid"), return_inverse=True)[1]
        if "rlnHelicalTubeID" not in self.source.columns:
            return np.unique(self.image_ids, return_inverse=True)[1]  # a subset's ids have gaps
        named = "rlnMicrographName" in self.source.columns
        micrographs = np.unique(self.column("rlnMicrographName"), return_inverse=True)[1] if named else self.stack_ids
        return np.unique((micrographs << 32) + self.column("rlnHelicalTubeID").astype(np.int64), return_inverse=True)[1]

    @cached_property
    def aberrations(self) -> Aberrations:
        """Beam tilt, the other higher-order aberrations, and anisotropic magnification."""
        return read_aberrations(self)

    @cached_property
    def field_of_view_angstrom(self) -> float | None:
        """The commonest box size × pixel size, or None if either is unknown."""
        if self.pixel_size is None or self.box_size is None:
            return None
        widths = self.box_size * self.pixel_size
        values, counts = np.unique(widths[np.isfinite(widths) & (widths > 0)], return_counts=True)
        return float(values[counts.argmax()]) if len(values) else None

    @property
    def width_angstrom(self) -> float:
        """`field_of_view_angstrom`, where it has to be known."""
        if self.field_of_view_angstrom is None:
            self.require("pixel_size")
            self.check_stacks()
        assert self.field_of_view_angstrom is not None
        return self.field_of_view_angstrom

    @property
    def common_box_size(self) -> int:
        """The largest even box that every particle can supply on the common field of view."""
        return int(self._spans.min() * (1 + SAME_SPAN)) // 2 * 2

    def check_stacks(self) -> None:
        """Check from the headers alone that every stack is there and whole, and holds the images asked of it."""
        for positions in self._by_stack(np.arange(len(self))):
            self._check_stack(positions)

    def read_images(self, rows: ArrayLike) -> np.ndarray:
        """Return the `(n, D, D)` float32 images at `rows`, as stored."""
        positions = self._positions(rows)
        sizes = np.unique(self._box_sizes[positions if len(positions) else slice(1)])
        if len(sizes) > 1:
            raise InputError(
                f"{self.path} mixes boxes of {sizes.tolist()} pixels, which do not fit in one array. "
                "Read one optics group at a time, or use read_spectra."
            )
        images = None
        for places, block in self.read_blocks(positions):
            if images is None:  # allocated only now that the stack has confirmed the box size
                images = np.empty((len(positions), *block.shape[1:]), dtype=np.float32)
            images[places] = block
        return np.empty((0, *sizes, *sizes), dtype=np.float32) if images is None else images

    def read_spectra(self, rows: ArrayLike, box_size: int) -> np.ndarray:
        """Return `(n, box_size, box_size // 2 + 1)` complex64 Fourier-cropped spectra, in the layout of `rfft2`.

        Index k stands for k / `field_of_view_angstrom` per Å in every row, and the phase origin is pixel D//2.
        White noise of variance 1 has unit power. `sign` is applied; shifts and the CTF are not.
        """
        positions = self._positions(rows)
        return self.spectra_of(positions, self.read_blocks(positions), box_size, "cpu").numpy()

    def spectra_of(
        self, positions: np.ndarray, blocks: Iterable[Block], box_size: int, device: "torch.device | str"
    ) -> "torch.Tensor":
        """Compute `read_spectra` on a device, from the `read_blocks` of these `(n,)` positions."""
        import torch  # reading metadata alone does without it

        from nuvit_hf.models.particle_images import cropped_spectra

        spans = self._spans[positions]
        if box_size < 2 or (box_size > spans * (1 + SAME_SPAN)).any():
            raise InputError(
                f"The images of {self.path} cannot supply a box of {box_size}. "
                f"Choose a box size from 2 to {self.common_box_size}."
            )
        spectra = torch.empty((len(positions), box_size, box_size // 2 + 1), dtype=torch.complex64, device=device)
        for places, images in blocks:
            for span in (distinct_spans := np.unique(spans[places])):
                chosen = spans[places] == span if len(distinct_spans) > 1 else slice(None)
                values = cropped_spectra(torch.from_numpy(images[chosen]).to(device), box_size, float(span))
                spectra.index_copy_(0, torch.from_numpy(places[chosen]).to(device), values)
        if self.sign is not None:
            spectra *= torch.tensor(self.sign[positions, None, None], dtype=torch.float32, device=device)
        return spectra

    def _positions(self, rows: ArrayLike) -> np.ndarray:
        """Return positions, a boolean mask or a range as `(n,)` positions."""
        positions = np.atleast_1d(rows)
        if positions.dtype == bool and positions.shape == (len(self),):
            return np.flatnonzero(positions)
        if positions.ndim > 1 or (positions.size and positions.dtype.kind not in "iu"):
            raise InputError(f"Rows of {self.path} must be a list of whole numbers, or a mask of {len(self)} booleans.")
        if (outside := (positions < -len(self)) | (positions >= len(self))).any():
            raise InputError(f"{self.path} has no particle {positions[outside][0]}: choose from 0 to {len(self) - 1}.")
        return positions.astype(np.intp)

    def _fix(self, need: Need, field: str) -> str:
        if need != "shifts":
            return self.source.fixes[need]
        return self.source.fixes.get(field, "Give the particle file of a 2D classification or a refinement.")

    def _label(self, field: str) -> str:
        return self.source.labels.get(field, field)

    def _error(self, position: int | np.integer, problem: str) -> InputError:
        return row_error(self.path, self.rows[position], problem)

    def _check_values(self, field: str) -> None:
        if (values := getattr(self, field)) is None:
            return
        valid, expected = np.isfinite(values), "finite"
        if field in VALID_RANGES:
            low, high = VALID_RANGES[field]
            valid, expected = (values >= low) & (values <= high), f"from {low:g} to {high:g}"
        if not valid.all():
            where = np.unravel_index(valid.argmin(), valid.shape)
            raise self._error(
                where[0],
                f"{self._label(field)} is {values[where]:g}, but must be {expected}. Correct it, or remove the row.",
            )

    @cached_property
    def _box_sizes(self) -> np.ndarray:
        return np.full(len(self), self._layout(0).box_size) if self.box_size is None else self.box_size

    @cached_property
    def _spans(self) -> np.ndarray:
        """`(N,)` widths of the common field of view, in each row's own pixels."""
        box_sizes = self._box_sizes
        if self.pixel_size is not None or np.ptp(box_sizes):
            self.require("pixel_size")
        if self.pixel_size is None or self.field_of_view_angstrom is None:
            return box_sizes
        return self.field_of_view_angstrom / self.pixel_size

    def _by_stack(self, positions: np.ndarray) -> list[np.ndarray]:
        """Split the places 0 to n - 1 of `positions` by stack, each in the order of its file."""
        stacks = self.stack_ids[positions]
        order = np.lexsort((self.image_index[positions], stacks))
        return np.split(order, np.flatnonzero(np.diff(stacks[order])) + 1) if len(order) else []

    def _layout(self, position: int) -> Layout:
        try:
            return self.source.stacks.layout(self.stack_ids[position])
        except InputError as error:
            raise self._error(position, str(error)) from error

    def _check_stack(self, positions: np.ndarray) -> None:
        """Check particles that share a stack against its header."""
        stack, count, box_size, *_ = self._layout(positions.min())
        fix = "Pass --data-dir with the folder of the stacks that this file was made from, or extract them again."
        if (wrong := positions[self._box_sizes[positions] != box_size]).size:
            expected = self._box_sizes[wrong.min()]
            raise self._error(wrong.min(), f"the box should be {expected} pixels, but {stack} has {box_size}. {fix}")
        indices = self.image_index[positions]
        if (wrong := positions[(indices < 0) | (indices >= count)]).size:
            number = self.image_index[wrong.min()] + 1
            raise self._error(
                wrong.min(), f"it asks for image {number} (counting from 1) of {stack}, which holds {count}. {fix}"
            )

    def read_blocks(self, positions: np.ndarray) -> Iterator[Block]:
        """Yield the checked images at these `(n,)` positions, stack by stack."""
        for places in self._by_stack(positions):
            members = positions[places]
            self._check_stack(members)
            stack = self.stack_ids[members[0]]
            for block, images in self.source.stacks.read_blocks(stack, self.image_index[members]):
                low, high = images.min(axis=(1, 2)), images.max(axis=(1, 2))
                finite = np.isfinite(low) & np.isfinite(high)
                if (wrong := ~finite | (low == high)).any():
                    first = wrong.argmax()
                    position = members[block][first]
                    raise self._error(
                        position,
                        f"image {self.image_index[position] + 1} (counting from 1) of "
                        f"{self._layout(position).path} "
                        f"{'is constant' if finite[first] else 'holds NaN or infinite values'}. "
                        "Remove the particle, or extract it again.",
                    )
                if on_read := self.source.stacks.on_read:
                    on_read(self.rows[members[block]], images)
                yield places[block], images
