"""A model's card for the Hub, made from its run's record."""

import json
from typing import Any

import jinja2
from huggingface_hub import EvalResult, ModelCardData

from nuvit_hf.models.configuration_nuvit import NUViTConfig


def model_card(name: str, config: NUViTConfig, parameters: int, record: dict[str, Any] | None) -> str:
    """Return a README with Hub metadata. `name` is what its snippet loads; a model that no run made has no record."""
    is_classifier = config.architectures == ["NUViTForImageClassification"]
    takes_images = is_classifier and config.token_kind != "slices"
    hub_data = record and record.get("hub_data")
    results = [
        EvalResult(
            task_type="image-classification",
            dataset_type=hub_data or "private",
            dataset_name=hub_data or "The authors' own data",
            dataset_split=split,
            metric_type=metric,
            metric_value=round(value, 4),
        )
        for split, scores in (record["results"] if record and is_classifier else {}).items()
        for metric, value in scores.items()
    ]
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="image-classification" if takes_images else None,
        tags=["nuvit", "custom_code", *([] if takes_images else ["cryo-em"])],
        datasets=hub_data,
        model_name=name.rpartition("/")[2],
        eval_results=results or None,
    )
    environment = jinja2.Environment(loader=jinja2.PackageLoader("nuvit_hf.report", "."), trim_blocks=True)
    return environment.get_template("model_card.md.jinja").render(
        metadata=metadata.to_yaml(),
        name=json.dumps(name),
        config=config,
        parameters=parameters,
        record=record,
        results=results,
        is_classifier=is_classifier,
        takes_images=takes_images,
        recipe=record and json.dumps(record["recipe"], indent=2),
    )
