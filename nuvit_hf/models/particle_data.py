"""What a particle's metadata must be, whether they come from a file or from a call of the processor."""

CTF_FIELDS = ("defocus_u", "defocus_v", "defocus_angle", "voltage", "spherical_aberration", "amplitude_contrast")
VALID_RANGES = {"pixel_size": (0.01, 1000.0), "voltage": (1.0, 5000.0), "amplitude_contrast": (0.0, 1.0)}
MIN_DEFOCUS_ANGSTROM = 20
SAME_SPAN = 1e-5  # relative; covers pixel sizes that were rounded to float32 or to six decimals
