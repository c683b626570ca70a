"""Look at every state once before imaging: where its density lies, and how strong its images are."""

import math
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from nuvit_hf.simulate.particles.density import occupied, sample_volume, soft_mask
from nuvit_hf.simulate.particles.microscope import Microscope
from nuvit_hf.simulate.particles.presets import Specimen
from nuvit_hf.simulate.particles.settings import ParticleSettings
from nuvit_hf.simulate.particles.table import draw_exposures

TRIAL_IMAGES = 2000


@dataclass(frozen=True)
class Survey:
    scale: float  # takes a sampled volume to the scale on which the noise has unit variance
    snr: float  # of the written stack
    mask: np.ndarray  # (D, D, D), covering every state


def survey_specimen(specimen: Specimen, settings: ParticleSettings) -> Survey:
    """Measure the signal on trial images that depend on neither the seed nor the count, so neither does the scale."""
    variance, noise_gain, inside = _measure(specimen, settings, settings.box_size)
    noise_variance = variance / settings.snr
    if settings.noise_box_size:
        # Cropping keeps the noise's power in each remaining Fourier coefficient.
        uncropped_variance, uncropped_gain, _ = _measure(specimen, settings, settings.noise_box_size)
        noise_variance = uncropped_variance / settings.snr * noise_gain / uncropped_gain
    mask = soft_mask(inside, specimen.field_of_view / settings.box_size)
    return Survey(noise_variance**-0.5, variance / noise_variance, mask)


def _measure(specimen: Specimen, settings: ParticleSettings, box_size: int) -> tuple[float, float, np.ndarray]:
    """Return the clean images' variance, the noise's variance per unit of Fourier power, and the occupied voxels."""
    microscope = Microscope(box_size, specimen.field_of_view, settings.noise_colour)
    molecules = specimen.states.molecules
    per_state = math.ceil(TRIAL_IMAGES / len(molecules))
    rng = np.random.default_rng(0)
    inside, sums = np.zeros((box_size,) * 3, bool), np.zeros(2)
    for make in tqdm(molecules, desc="Measuring the signal", unit="state", disable=None):
        volume = sample_volume(make(), box_size, specimen.field_of_view, specimen.b_factor)
        inside |= occupied(volume)
        exposures = draw_exposures(per_state, specimen.max_shift, settings.contrast, rng)
        for start in range(0, per_state, microscope.batch_size):
            images = microscope.clean_images(volume, exposures[start : start + microscope.batch_size])
            sums += images.sum(dtype=float), np.square(images, dtype=float).sum()
    mean, mean_square = sums / (len(molecules) * per_state * box_size**2)
    return float(mean_square - mean**2), microscope.mean_noise_power / box_size**2, inside
