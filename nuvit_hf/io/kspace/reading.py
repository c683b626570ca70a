"""The reading of a set of bare arrays: decided once from a sample, then applied to each file alike."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.kspace import cartesian
from nuvit_hf.io.kspace.axes import (
    CARTESIAN_AXES,
    SINGLE,
    TRAJECTORY_AXES,
    Samples,
    axis_names,
    bart_names,
    first_of_series,
    warn_of_series,
)
from nuvit_hf.io.kspace.bare import BareArray, coils_or_slices, is_image, sampled_centre
from nuvit_hf.io.kspace.cartesian import FREQUENCIES, index_of, per_axis, place_of_peak
from nuvit_hf.io.kspace.options import Stated, flag
from nuvit_hf.io.kspace.trajectories import grid_centre, sampled_kspace, to_radians, trajectory_axes
from nuvit_hf.models.mri_data import KSpace

Reading = dict[str, Any]
"""Options by name, as a processor stores them. `axes` has a key for each form of array, such as "axes.3d".

"stated" lists the keys on which the user insists. Files are not checked against those.
"""

_THIRD = "bart_third_axis"
_CENTRES = ("kspace_centre", "image_centre")
_CARRIED = ("trajectory_unit", "matrix", "variable", "complex_as")


def stated_reading(stated: Sequence[Stated], known: Reading) -> Reading:
    """Return those options of a set's files that are never found from values, if the files agree on them."""
    values = {key: {options[key] for options in stated if key in options} for key in _CARRIED}
    agreed = {key: min(texts) for key, texts in values.items() if len(texts) == 1}
    if not all("complex_as" in options for options in stated):
        agreed.pop("complex_as", None)  # the other files may be of the other kind
    return agreed and agreed | {"stated": sorted({*agreed, *known.get("stated", ())})}


def fastmri_reading(stated: Sequence[Stated]) -> Reading:
    """Return the options that all these files, which describe themselves, are given in place of fastMRI's layout."""
    values = {key: {options.get(key) for options in stated} for key in ("axes", *_CENTRES)}
    return {f"{key}.fastmri": texts.pop() for key, texts in values.items() if len(texts) == 1 and None not in texts}


def decide_reading(arrays: Sequence[BareArray], known: Reading) -> Reading:
    """Complete what is `known`, such as a model's reading, for the set of k-space that `arrays` are a sample of."""
    reading = dict(known)

    def settle(key: str, group: list[BareArray], find: Callable[[list[BareArray]], str] | None = None) -> None:
        values = {array.stated.get(key.partition(".")[0]) for array in group}
        if len(values) == 1 and None not in values:
            reading.update({key: values.pop(), "stated": sorted({key, *reading.get("stated", ())})})
        elif None in values and find and key not in reading:
            reading[key] = find([array for array in group if key.partition(".")[0] not in array.stated])

    for key in dict.fromkeys(map(_axes_key, arrays)):
        group = [array for array in arrays if _axes_key(array) == key]
        settle(key, group, None if _has_bart_layout(group[0]) else partial(_find_axes, reading=reading))
    if stacked := [array for array in arrays if _has_third_axis(array, reading)]:
        settle(_THIRD, stacked, lambda group: _commonest(map(cartesian.bart_third_axis, group)))
    for key, find in zip(_CENTRES, (_find_kspace_centre, _find_image_centre), strict=True):
        settle(key, [x for x in arrays if x.points is None and not x.is_bart], partial(find, reading=reading))
        settle(f"{key}.bart", [x for x in arrays if x.points is None and x.is_bart])
    return reading


def for_later_sets(reading: Reading, arrays: Iterable[BareArray]) -> Reading:
    """Have later files checked against the stated options too, unless this sample itself would then be refused."""
    checked = {key: value for key, value in reading.items() if key != "stated"}
    try:
        for array in arrays:
            own = {name: text for name, text in array.stated.items() if text not in checked.values()}
            as_kspace(replace(array, stated=own), checked)
    except InputError:
        return reading
    return checked


def describe_reading(reading: Reading, arrays: Sequence[BareArray]) -> str:
    """Spell the part of a reading that bears on these arrays as the options that would state it."""
    parts = ["--complex-as kspace"]
    for array in arrays:
        names = [name for name in _names(array, reading) if name != SINGLE or not array.is_bart]
        keys = _CENTRES if array.points is None else ("trajectory_unit", "matrix")
        parts += [f"--axes {','.join(names)}", *(f"{flag(x)} {y}" for x in keys if (y := _option(array, reading, x)))]
    return " ".join(sorted(set(parts), key=lambda part: (part != parts[0], part)))


def as_kspace(array: BareArray, reading: Reading, decided_from_it: bool = False) -> KSpace:
    """Read an array by its own options, and else its set's reading. Refuse it if it plainly contradicts the reading."""
    path, names = array.path, _names(array, reading)
    warn_of_series(path, array.values.shape, names)

    def is_checked(key: str) -> bool:
        return not (decided_from_it or key.partition(".")[0] in array.stated or key in reading.get("stated", ()))

    checks_axes = is_checked(_axes_key(array)) and not _has_bart_layout(array)
    if array.points is not None:
        points, shape = to_radians(path, array.points, reading | array.stated)
        kspace = sampled_kspace(path, *first_of_series(array.values, names), points, shape)
        if checks_axes and points.size == 2 * kspace.values.shape[-1]:
            _refuse_swapped(array, grid_centre(kspace.values, points.reshape(-1, 2), shape))
        return KSpace(np.ascontiguousarray(kspace.values), kspace.trajectory, shape)

    kspace_centre, image_centre = (_option(array, reading, key) for key in _CENTRES)
    if "complex_as" not in array.stated and "complex_as" not in reading.get("stated", ()):
        _refuse_non_cartesian(array, names, _is_stated(array, reading, _axes_key(array)))
    if is_checked("kspace_centre") and not array.is_bart:
        _refuse_other_peak(array, names, kspace_centre)
    values = cartesian.with_centred_image(cartesian.with_centred_kspace(array, names, kspace_centre), image_centre)
    if checks_axes and values.shape[2] == 1:
        _refuse_swapped(array, sampled_centre(values[:, :, 0]))
    if is_checked("image_centre") and not array.is_bart and cartesian.wrapping(values)[1:] == [1, 1]:
        other = _join(["corner" if place == "middle" else "middle" for place in image_centre.split(",")])
        raise _contradiction(array, "its object wraps around the image's edges", "image_centre", image_centre, other)
    return KSpace(np.ascontiguousarray(cartesian.partitions_to_slices(values)))


def _has_bart_layout(array: BareArray) -> bool:
    return array.is_bart and (array.points is None or len(array.stored) == 1)


def _has_third_axis(array: BareArray, reading: Reading) -> bool:
    is_open = array.is_bart and array.points is None and "axes" not in array.stated and "axes.bart" not in reading
    return is_open and array.stored.ndim > 2 and min(array.stored.shape[:3]) > 1


def _axes_key(array: BareArray) -> str:
    form = "bart" if _has_bart_layout(array) else f"{array.stored.ndim}d"
    return f"axes.{form}" if array.points is None else f"axes.{form}.non_cartesian"


def _is_stated(array: BareArray, reading: Reading, key: str) -> bool:
    return key.partition(".")[0] in array.stated or key in reading.get("stated", ())


def _option(array: BareArray, reading: Reading, key: str) -> str:
    """Return a file's own option, or else its set's. BART's format fixes the centres."""
    return array.stated.get(key) or (
        reading.get(f"{key}.bart", "middle") if array.is_bart and key in _CENTRES else reading.get(key, "")
    )


def _names(array: BareArray, reading: Reading) -> list[str]:
    """Name each of an array's axes."""
    shape, axes = array.stored.shape, array.stated.get("axes") or reading.get(_axes_key(array))
    if axes:
        return axis_names(array.path, shape, axes, CARTESIAN_AXES if array.points is None else TRAJECTORY_AXES)
    if not _has_bart_layout(array):
        raise InputError(f"{array.path} has shape {shape}, unlike the rest of its set. Name its axes with --axes.")
    if array.points is not None:
        return bart_names(shape, ("echo", "sample", "spoke"))
    return cartesian.bart_layout(shape, reading.get(_THIRD, "z"))


def _commonest(votes: Iterable[str]) -> str:
    """Return the commonest vote that is not blank, or a blank."""
    return next((vote for vote, _ in Counter(filter(None, votes)).most_common(1)), "")


def _join(places: list[str]) -> str:
    return places[0] if len(set(places)) == 1 else ",".join(places)


def _find_axes(arrays: list[BareArray], reading: Reading) -> str:
    """Let each array vote on the name of each axis. One that leaves an axis unclear follows the others."""
    first = arrays[0]
    votes = [_cartesian_vote(x) if x.points is None else _non_cartesian_vote(x, reading) for x in arrays]
    inner = [tuple(name if name not in ("coil", "slice") else "" for name in vote) for vote in votes]
    usual = Counter(filter(any, inner)).most_common(1)
    votes = [vote for vote, own in zip(votes, inner, strict=True) if usual and own == usual[0][0]] or votes
    sizes = np.max([array.stored.shape for array in arrays], 0)
    names = [_commonest(x) or ("" if size > 1 else SINGLE) for *x, size in zip(*votes, sizes, strict=True)]
    named = [name for name in names if name != SINGLE]
    if "" not in named and len(set(named)) == len(named):
        return ",".join(names)
    if first.points is not None:
        raise InputError(
            f"{first.path}: the values do not show which axes are coils and which are slices. Name them in their "
            f"stored order from {', '.join(TRAJECTORY_AXES)}, time and echo, such as --axes coil,spoke,sample."
        )
    if len(peaked := first.peaked_axes) < 2 or (len(peaked) == 2 and is_image(_planes(first, peaked))):
        raise first.not_cartesian()
    spatial, rest = iter("zyx"[-len(peaked) :]), iter(("coil", "slice", "time"))
    example = [next(spatial if axis in peaked else rest, "echo") for axis, size in enumerate(sizes) if size > 1]
    raise InputError(
        f"{first.path} has shape {first.stored.shape}, and its values do not show which axes are coils, slices or a "
        f"third frequency. Name them from {', '.join(CARTESIAN_AXES)}, time and echo, such as "
        f"--axes {','.join(example)}."
    )


def _planes(array: BareArray, axes: Sequence[int]) -> Samples:
    return np.moveaxis(array.values, axes, (-2, -1))


def _with_names(count: int, inner: dict[int, str], others: list[str]) -> list[str]:
    rest = iter(others)
    return [inner[axis] if axis in inner else next(rest) for axis in range(count)]


def _cartesian_vote(array: BareArray) -> list[str]:
    long = [axis for axis, size in enumerate(array.stored.shape) if size > 1]
    if len(axes := long if len(long) == 2 else array.peaked_axes) != 2:
        return [""] * array.stored.ndim
    planes = _planes(array, axes)
    if len(long) > 2:
        for place, axis in zip((-2, -1), axes, strict=True):
            size = planes.shape[place]
            if shift := size // 2 - index_of(place_of_peak(array.profiles[axis]), size):
                planes = np.roll(planes, shift, place)
    return _with_names(planes.ndim, dict(zip(axes, "yx", strict=True)), coils_or_slices(sampled_centre(planes)))


def _non_cartesian_vote(array: BareArray, reading: Reading) -> list[str]:
    assert array.points is not None
    points, shape = to_radians(array.path, array.points, reading | array.stated)
    axes = trajectory_axes(array.path, array.values, None, points)
    if points.ndim > 3 or len(axes) > 2:
        return [""] * array.stored.ndim
    values = np.moveaxis(array.values, axes, range(-len(axes), 0))
    values = values.reshape(*values.shape[: -len(axes)], -1)
    others = [""] * (values.ndim - 1)
    if values.size > values.shape[-1]:
        others = coils_or_slices(grid_centre(values, points.reshape(-1, 2), shape))
    readout_first = sorted(axes, key=lambda axis: array.profiles[axis].mean() / array.profiles[axis].max())
    return _with_names(array.stored.ndim, dict(zip(readout_first, ("sample", "spoke"), strict=False)), others)


def _peaks(array: BareArray, names: list[str]) -> dict[str, Any]:
    """Return the energy along each frequency that has a peak."""
    return {names[axis]: array.profiles[axis] for axis in array.peaked_axes if names[axis] in FREQUENCIES}


def _find_kspace_centre(arrays: list[BareArray], reading: Reading) -> str:
    """Take for each axis the median of the files' peaks."""
    peaks, places = [_peaks(array, _names(array, reading)) for array in arrays], []
    for name in FREQUENCIES if any("z" in own for own in peaks) else FREQUENCIES[1:]:
        found = [(place_of_peak(own[name]), len(own[name])) for own in peaks if name in own]
        found.sort(key=lambda peak: index_of(*peak) / peak[1])
        places.append(found[len(found) // 2][0] if found else "middle")
    return _join(places)


def _find_image_centre(arrays: list[BareArray], reading: Reading) -> str:
    """Choose "corner" where objects nearly always wrap around the edges. An axis with no sign follows the others."""
    signs, is_deep = [], False
    for array in arrays:
        values = cartesian.with_centred_kspace(array, _names(array, reading), _option(array, reading, "kspace_centre"))
        signs.append(cartesian.wrapping(values))
        is_deep |= values.shape[2] > 1
    wrapped, centred = (np.equal(signs, sign).sum(0) for sign in (1, -1))
    likely = wrapped > 3 * centred
    # A few objects that lie at one edge of the image are not a convention.
    votes = np.where(likely & ((2 * wrapped > len(arrays)) | likely[1:].all()), 1, -np.sign(wrapped + centred))
    return _join(["corner" if (vote or votes.sum()) > 0 else "middle" for vote in votes[0 if is_deep else 1 :]])


def _contradiction(array: BareArray, sign: str, key: str, ours: str, own: str) -> InputError:
    return InputError(
        f"{array.path} does not fit {flag(key)} {ours}, which its set or the model is read with: {sign}. If it is "
        f"stored in another way, give it {flag(key)} {own}, or that in a table's column {key}. Else state {ours}."
    )


def _refuse_non_cartesian(array: BareArray, names: list[str], are_stated: bool) -> None:
    cartesian.refuse_other_axes(array, names)
    if not {"y", "x"} <= set(names) or is_image(_planes(array, [names.index("y"), names.index("x")])):
        raise array.not_cartesian()
    if not (are_stated or {"y", "x"} <= _peaks(array, names).keys()):
        raise array.not_cartesian()


def _refuse_other_peak(array: BareArray, names: list[str], centre: str) -> None:
    """A peak near the set's is no contradiction: an object's phase moves it, and magnitudes do not depend on that."""
    peaks, places = _peaks(array, names), dict(zip(FREQUENCIES, per_axis(centre), strict=True))
    for name, energy in peaks.items():
        distance = abs(int(energy.argmax()) - index_of(places[name], len(energy))) / len(energy)
        if min(distance, 1 - distance) > 1 / 3:
            own = _join([place_of_peak(peaks[x]) if x in peaks else "middle" for x in FREQUENCIES if x in names])
            raise _contradiction(array, "its peak is elsewhere", "kspace_centre", centre, own)


def _refuse_swapped(array: BareArray, centre: Samples) -> None:
    """Stop if the slices of the `(slices, coils, h, w)` middle of k-space are plainly coils, or the coils slices."""
    for ours, own in zip(("slice", "coil"), coils_or_slices(centre, plainly=True), strict=True):
        if own and own != ours:
            raise InputError(
                f"{array.path} has shape {array.stored.shape}, and what its set or the model reads as {ours}s are "
                f"plainly {own}s. Name its axes with --axes, or in a table's column axes."
            )
