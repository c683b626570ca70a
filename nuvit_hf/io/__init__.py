"""Users' files to arrays and metadata, and back."""

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.particles import read_particles
from nuvit_hf.io.particles.table import Particles

__all__ = ["InputError", "Particles", "read_particles"]
