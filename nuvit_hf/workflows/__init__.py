"""One public function per command."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "evaluation": ["evaluate"],
        "prediction": ["predict"],
        "lattice_simulation": ["simulate_lattices"],
        "training": ["train"],
    },
)
