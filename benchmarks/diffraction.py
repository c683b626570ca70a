"""How many raw frames of 256² a second `predict` classifies, from the file to the answer, in a running process.

python benchmarks/diffraction.py
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import hdf5plugin
import numpy as np
from measuring import median_seconds, write_results

from nuvit_hf.cli.main import keep_freed_memory
from nuvit_hf.workflows import predict, simulate_diffraction, train

if __name__ == "__main__":
    keep_freed_memory()
    with TemporaryDirectory() as scratch:
        data, run = Path(scratch, "data"), Path(scratch, "run")
        simulate_diffraction(data, train=10, test=250, seed=31)
        train(data, run, {"trials": False, "training": {"epochs": 1}}, diffraction=True)
        frames = np.load(data / "test.npy")
        with h5py.File(data / "test.h5", "w") as file:
            file.create_dataset("entry/data/data", data=frames, chunks=(1, 256, 256), **hdf5plugin.Bitshuffle())
        jobs = {
            "NPY": lambda: predict(run, data / "test.npy"),
            "HDF5 with Eiger's compression": lambda: predict(run, data / "test.h5"),
            "NPY, with --beam-centre": lambda: predict(run, data / "test.npy", beam_centre="127,127"),
        }
        rows = [{"input": name, "frames_a_second": len(frames) / x} for name, x in median_seconds(jobs, 3).items()]
    write_results("diffraction", rows)
