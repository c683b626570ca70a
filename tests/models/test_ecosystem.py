import base64
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
    ImageClassificationPipeline,
    pipeline,
)


@pytest.fixture
def saved(build, tmp_path):
    def save(value_scale="by_type", **settings):
        model, processor = build(**settings)
        processor.value_scale = value_scale
        model.save_pretrained(tmp_path / "model")
        processor.save_pretrained(tmp_path / "model")
        return model, processor, tmp_path / "model"

    return save


def test_the_auto_classes_load_what_was_saved(saved, token_kind, pictures):
    model, processor, folder = saved(token_kind=token_kind, max_frequency=0.8)
    inputs = AutoImageProcessor.from_pretrained(folder)(pictures, return_tensors="pt")
    expected = model(**processor(pictures, return_tensors="pt")).logits
    assert_close(AutoModelForImageClassification.from_pretrained(folder)(**inputs).logits, expected)
    assert_close(model.classifier(AutoModel.from_pretrained(folder)(**inputs).pooler_output), expected)


def test_a_new_head_on_old_weights(saved):
    model, _, folder = saved()
    config = AutoConfig.from_pretrained(folder, id2label={str(n): f"c{n}" for n in range(7)}, finetuning_task="x")
    other = AutoModelForImageClassification.from_pretrained(folder, config=config, ignore_mismatched_sizes=True)
    images = torch.randn(2, 1, 16, 16)
    assert other(images).logits.shape == (2, 7) and 0.05 < other.classifier.weight.std() < 0.5
    assert_close(other.nuvit(images).pooler_output, model.nuvit(images).pooler_output)


def stock_pipeline(folder):
    return pipeline("image-classification", str(folder), pipeline_class=ImageClassificationPipeline)


@pytest.mark.parametrize("task", ["image-classification", "nuvit-classification"])
def test_pipelines_give_the_models_probabilities(saved, task, pictures, tmp_path):
    model, processor, folder = saved(token_kind="wave_packets", num_channels=3)
    Image.fromarray(pictures[0]).save(tmp_path / "a.png")
    answers = pipeline(task, str(folder))([str(tmp_path / "a.png"), Image.fromarray(pictures[1])], batch_size=2)
    expected = model(**processor(pictures[:2], return_tensors="pt")).logits.softmax(1).detach()
    scores = [[x["score"] for x in sorted(answer, key=lambda x: x["label"])] for answer in answers]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_the_usual_pipeline_sees_a_drawing_on_a_clear_ground_and_takes_base64(saved, tmp_path):
    model, processor, folder = saved(token_kind="wave_packets")
    ink = np.random.default_rng(0).integers(0, 2, (16, 16), np.uint8) * 255
    Image.fromarray(np.dstack([np.zeros((16, 16, 3), np.uint8), ink])).save(tmp_path / "clear.png")
    Image.fromarray(255 - ink).save(tmp_path / "shown.png")
    expected = model(**processor(255 - ink, return_tensors="pt")).logits.softmax(1).max().item()
    inputs = [str(tmp_path / "clear.png"), base64.b64encode((tmp_path / "shown.png").read_bytes()).decode()]
    answers = pipeline("image-classification", str(folder))(inputs)
    assert [x[0]["score"] for x in answers] == pytest.approx([expected] * 2, abs=1e-6)
    assert stock_pipeline(folder)(inputs[0])[0]["score"] != pytest.approx(expected, abs=1e-6)


def test_other_models_keep_transformers_own_pipeline():
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(hidden_size=12, num_hidden_layers=1))
    found = pipeline("image-classification", vit, image_processor=transformers.ViTImageProcessorPil())
    assert type(found) is ImageClassificationPipeline and len(found(Image.new("RGB", (8, 8)))) == 2


def test_our_pipeline_follows_a_processor_with_a_finer_grid(saved, pictures):
    model, processor, folder = saved()
    processor.num_shells = 32
    expected = model(**processor(pictures[0], return_tensors="pt")).logits.softmax(1).max().item()
    answers = pipeline("nuvit-classification", str(folder), image_processor=processor)(Image.fromarray(pictures[0]))
    assert answers[0]["score"] == pytest.approx(expected, abs=1e-5)


def test_16_bit_files_are_never_clipped_silently(saved, tmp_path):
    model, processor, folder = saved(value_scale="as_stored")
    array = np.random.default_rng(0).integers(300, 4000, (16, 16), np.uint16)
    Image.fromarray(array).save(tmp_path / "deep.png")
    ours = pipeline("nuvit-classification", str(folder))
    expected = model(**processor(array, return_tensors="pt")).logits.softmax(1).max().item()
    assert ours(str(tmp_path / "deep.png"))[0]["score"] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="clips files to 8 bits"):
        stock_pipeline(folder)(str(tmp_path / "deep.png"))
    ours.save_pretrained(tmp_path / "again")
    assert "custom_pipelines" not in json.loads((tmp_path / "again" / "config.json").read_text())


@pytest.mark.parametrize("size", [16, 15])
def test_symmetric_classes_are_averaged_over_a_mirror_and_new_ones_are_not(saved, token_kind, size, pictures):
    settings = {
        "token_kind": token_kind,
        "image_size": size,
        "spoke_stem": "object",
        "patch_size": 8 if token_kind == "spectral" else size // 3 - (size == 16),
    }
    plain, processor, _ = saved(**settings)
    inputs, mirrored = (processor([x[:, ::step] for x in pictures], return_tensors="pt") for step in (1, -1))
    alone, expected = plain(**inputs).logits, (plain(**inputs).logits + plain(**mirrored).logits) / 2
    model, _, folder = saved(**settings, symmetric_labels=list(plain.config.label2id))
    images = processor.normalize_images(torch.cat([processor.prepare_slices(x) for x in pictures]))
    assert (alone - expected).abs().max() > 0.01
    for logits in (model(**inputs).logits, model(images).logits):
        assert_close(logits, expected, atol=2e-3, rtol=0)
    assert_close(model.train()(**inputs).logits, alone)
    assert_close(model.eval()(**inputs).logits, expected, atol=2e-3, rtol=0)
    renamed = AutoModelForImageClassification.from_pretrained(folder, id2label=dict(enumerate("bdq")))
    assert_close(renamed(**inputs).logits, alone)


def test_lora_trains_saves_and_reloads(saved, tmp_path):
    model, _, folder = saved()
    images = torch.randn(2, 1, 16, 16)
    before = model(images).logits
    tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=["classifier"]))
    tuned(images, labels=torch.tensor([0, 1])).loss.backward()
    torch.optim.SGD(tuned.parameters(), 0.5).step()
    tuned.save_pretrained(tmp_path / "lora")
    reloaded = PeftModel.from_pretrained(AutoModelForImageClassification.from_pretrained(folder), tmp_path / "lora")
    assert_close(reloaded(images).logits, tuned(images).logits)
    assert not torch.allclose(before, tuned(images).logits, atol=1e-2)


def test_the_whole_model_compiles_and_exports_as_one_graph(build, token_kind, pictures):
    model, processor = build(token_kind=token_kind, num_channels=3, num_hidden_layers=1, max_frequency=0.93)
    model.config.symmetric_labels = list(model.config.label2id)
    images, spectra = torch.randn(2, 3, 16, 16), processor(pictures, return_tensors="pt")
    exported = torch.export.export(model, (images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)).module()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager", dynamic=False)
    assert_close(compiled(images).logits, model(images).logits, atol=1e-4, rtol=0)
    assert_close(compiled(**spectra).logits, model(**spectra).logits)
    assert_close(exported(images.repeat(2, 1, 1, 1)).logits[2:], model(images).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "imports",
    [
        "import nuvit_hf.cli.main, sys; assert 'torch' not in sys.modules; import transformers",
        "import transformers.pipelines, nuvit_hf",
        "import nuvit_hf.models.particle_maps, transformers",
        "from nuvit_hf.workflows import backproject, inspect, select; assert 'transformers' not in sys.modules; "
        "import transformers",
    ],
)
def test_registration_works_in_any_order_of_imports(saved, imports):
    script = f"{imports}; transformers.pipeline('nuvit-classification', sys.argv[1])"
    subprocess.run([sys.executable, "-c", "import sys; " + script, saved()[2]], check=True)


def test_both_pipelines_and_the_processor_turn_a_photo_alike(saved, pictures, tmp_path):
    model, processor, folder = saved(num_channels=3)
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(pictures[0]).save(tmp_path / "a.png", exif=exif)
    expected = model(**processor(np.rot90(pictures[0], -1), return_tensors="pt")).logits
    assert_close(model(**processor(Image.open(tmp_path / "a.png"), return_tensors="pt")).logits, expected)
    for task in "image-classification", "nuvit-classification":
        score = pipeline(task, str(folder))(Image.open(tmp_path / "a.png"))[0]["score"]
        assert score == pytest.approx(expected.softmax(1).max().item(), abs=1e-5)


def test_the_stock_pipeline_refuses_a_slice_that_it_has_clipped(saved, tmp_path):
    folder, values = saved(value_scale="bright_level")[2], np.random.default_rng(0).random((32, 32))
    stock, ours = stock_pipeline(folder), pipeline("image-classification", str(folder))
    for name, array in {"8.png": (values * 255).astype("u1"), "16.png": (values * 400).astype("u2")}.items():
        Image.fromarray(array).save(tmp_path / name)
    Image.fromarray(values.astype("f4")).save(tmp_path / "float.tif")
    expected = stock(str(tmp_path / "8.png"))[0]["score"]
    for name in "16.png", "float.tif":
        assert ours(str(tmp_path / name))[0]["score"] == pytest.approx(expected, abs=0.01)
        with pytest.raises(ValueError, match="clips files to 8 bits"):
            stock(str(tmp_path / name))
