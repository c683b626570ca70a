"""One public function per command."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "analysis": ["analyze"],
        "backprojection": ["backproject"],
        "diffraction_simulation": ["simulate_diffraction"],
        "evaluation": ["evaluate"],
        "explanation": ["explain"],
        "exporting": ["export"],
        "inspection": ["inspect"],
        "embedding": ["embed"],
        "latents": ["volumes"],
        "lattice_simulation": ["simulate_lattices"],
        "map_comparison": ["fsc"],
        "masking": ["mask"],
        "mri_simulation": ["simulate_mri"],
        "particle_simulation": ["simulate_particles"],
        "prediction": ["predict", "predictions"],
        "publishing": ["publish"],
        "reconstruction": ["reconstruct"],
        "selection": ["select"],
        "training": ["train"],
    },
)
