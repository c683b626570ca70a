import itertools

import pytest
from particle_oracle import LOPSIDED, Project, write_pdb

from nuvit_hf.simulate.particles import survey as particle_survey
from nuvit_hf.workflows import simulate_particles


@pytest.fixture(scope="session")
def lopsided(tmp_path_factory):
    return write_pdb(tmp_path_factory.mktemp("models") / "lopsided.pdb", LOPSIDED)


@pytest.fixture(scope="session")
def antibody(shared_data):
    return shared_data / "structures" / "1hzh.pdb.gz"


@pytest.fixture(scope="session")
def simulate(tmp_path_factory, lopsided):
    """Run a small simulation and read it back. Only tests of the SNR pay for the full number of trial images."""
    folder, numbers = tmp_path_factory.mktemp("projects"), itertools.count()

    def run(structures=lopsided, trial_images=particle_survey.TRIAL_IMAGES // 100, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(particle_survey, "TRIAL_IMAGES", trial_images)
            options = {"count": 6, "box_size": 16, **options}
            return Project(simulate_particles(structures, folder / str(next(numbers)), **options))

    return run
