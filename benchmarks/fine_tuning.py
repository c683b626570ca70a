"""Fine-tuning nuvit-cifar100 on 1,000 CIFAR-10 images, beside training from scratch on them.

    python benchmarks/fine_tuning.py CIFAR10

CIFAR10 is a Hub name or a folder of parquet files. The checkpoint's model gets one schedule from either start, and
the default model its own. Each is scored on the whole test split. Data and runs go to runs/fine_tuning.
"""

import sys
from pathlib import Path

import datasets
from measuring import write_results

from nuvit_hf.io.run_records import read_record
from nuvit_hf.workflows import train

ROOT = Path(__file__).parents[1]
RUNS, CHECKPOINT = ROOT / "runs" / "fine_tuning", ROOT / "model_cards" / "nuvit-cifar100"
SCHEDULE = {"training": {"epochs": 15, "batch_size": 64}}

if __name__ == "__main__":
    if not (RUNS / "data").exists():
        cifar = datasets.load_dataset(sys.argv[1])
        few = cifar["train"].train_test_split(train_size=1000, stratify_by_column="label", seed=0)["train"]
        few.to_parquet(RUNS / "data" / "train.parquet")
        cifar["test"].to_parquet(RUNS / "data" / "test.parquet")
    train(RUNS / "data", RUNS / "fine-tuned", SCHEDULE, from_model=CHECKPOINT)
    same_model = read_record(RUNS / "fine-tuned")["recipe"]["model"]
    train(RUNS / "data", RUNS / "scratch, same model", SCHEDULE | {"model": same_model})
    train(RUNS / "data", RUNS / "scratch, default model in colour")
    records = {run.parent.name: read_record(run.parent) for run in sorted(RUNS.glob("*/run.json"))}
    rows = [
        {
            "start": name,
            "test_accuracy": x["results"]["test"]["accuracy"],
            "core_seconds": x["history"][-1]["core_seconds"],
        }
        for name, x in records.items()
    ]
    write_results("fine_tuning", rows)
