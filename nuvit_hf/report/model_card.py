"""A model's card for the Hub, made from its run's record."""

import json
import re
from typing import Any

import jinja2
import yaml
from huggingface_hub import EvalResult, ModelCardData
from pydantic import BaseModel, ConfigDict, field_validator

from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.report.score_notes import score_notes

_REGISTERING = "import nuvit_hf  # holds the model's code\n"


class About(BaseModel):
    """What a card says that a run cannot know.

    Attributes:
        dataset: The data's Hub name, or a short name for it.
        summary, data, use, limits: Paragraphs of Markdown. `data` is the place for credit.
        start: For a fine-tuned model, Markdown on the model that it started from.
        results: Scores by split, in place of the run's own.
    """

    model_config = ConfigDict(extra="forbid")

    license: str | None = None
    dataset: str | None = None
    summary: str = ""
    data: str = ""
    use: str = ""
    limits: str = ""
    start: str = ""
    results: dict[str, dict[str, float]] | None = None

    @field_validator("license")
    @classmethod
    def _as_the_hub_spells_it(cls, name: str | None) -> str | None:
        """The Hub's identifiers are in lower case, with hyphens: "Apache 2.0" is "apache-2.0"."""
        return name and "-".join(name.lower().split())


def _compute(record: dict[str, Any]) -> str:
    last = record["history"][-1]
    seconds, unit = (
        (last["core_seconds"], "core-")
        if re.fullmatch(r"[^×]* core\(s\)", record["hardware"])
        else (last["seconds"], "")
    )
    amount = f"{seconds / 3600:.1f} {unit}hours" if seconds > 3600 else f"{seconds / 60:.1f} {unit}minutes"
    return f"{amount} of training steps, on {record['hardware']}"


def describe_training(record: dict[str, Any]) -> str:
    """Return Markdown on a finished run's compute and recipe."""
    return f"Compute: {_compute(record)}.\n\n```yaml\n{yaml.safe_dump(record['recipe'], sort_keys=False)}```"


def model_card(
    name: str,
    config: NUViTConfig,
    processor: NUViTImageProcessor,
    parameters: int,
    record: dict[str, Any] | None,
    about: About,
    with_code: bool,
) -> str:
    """Return a README with Hub metadata. A model that no run made has no record.

    `name` is what its snippet loads. Without `with_code`, it names one of the package's own checkpoints.
    """
    is_classifier = config.architectures == ["NUViTForImageClassification"]
    takes_poses = config.tokens.needs_poses or bool(config.map_layout)
    corrections = ["shifts"] * processor.centre_by_shifts + ["CTFs"] * processor.flip_phases
    takes_particles = takes_poses or bool(corrections)
    dataset = about.dataset or (record and record.get("hub_data"))
    scores = about.results or (record["results"] if record and is_classifier else {})
    if config.num_labels <= 5:  # stored results may hold a top-5, which cannot be wrong
        scores = {split: {x: row[x] for x in row if x != "top5_accuracy"} for split, row in scores.items()}
    results = [
        EvalResult(
            task_type="image-classification" if is_classifier else "feature-extraction",
            dataset_type=dataset or "private",
            dataset_name=dataset or "The authors' own data",
            dataset_split=split,
            metric_type=metric,
            metric_value=round(value, 4),
        )
        for split, row in scores.items()
        for metric, value in row.items()
    ]
    metadata = ModelCardData(
        library_name="transformers",
        license=about.license,
        pipeline_tag="image-classification" if is_classifier and not takes_particles else None,
        tags=["nuvit", "custom_code", *(["cryo-em"] if takes_particles or processor.particle_calibration else [])],
        datasets=[dataset] if dataset and "/" in dataset else None,
        model_name=name.rpartition("/")[2],
        eval_results=results or None,
    )
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nuvit_hf.report", "."), trim_blocks=True, keep_trailing_newline=True
    )
    return environment.get_template("model_card.md.jinja").render(
        metadata=metadata.to_yaml(),
        checkpoint=f"checkpoint = {json.dumps(name) if with_code else f'nuvit_hf.checkpoint({json.dumps(name)})'}",
        registering="" if with_code else _REGISTERING,
        config=config,
        processor=processor,
        parameters=parameters,
        about=about,
        dataset=dataset,
        scores=scores,
        notes=score_notes(record) if record and not about.results else [],
        metrics=list(dict.fromkeys(metric for row in scores.values() for metric in row)),
        is_classifier=is_classifier,
        takes_particles=takes_particles,
        takes_poses=takes_poses,
        corrections=corrections,
        training=record and describe_training(record),
        is_fine_tuned=record and record.get("start"),
    )


def moved_card(card: str, name: str) -> str:
    """Point a card's snippet at `name`, where the model's code lies beside its weights."""
    line = f"checkpoint = {json.dumps(name)}"
    return re.sub(r"^checkpoint = .*$", lambda _: line, card.replace(_REGISTERING, ""), flags=re.MULTILINE)
