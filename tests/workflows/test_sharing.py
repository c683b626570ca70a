import base64
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from huggingface_hub import HfApi, ModelCard
from transformers import AutoImageProcessor, AutoModelForImageClassification, Trainer, TrainingArguments

from nuvit_hf.io import InputError
from nuvit_hf.io.images import read_image
from nuvit_hf.workflows import evaluate, export, predict, publish, publishing, train


class Hub(BaseHTTPRequestHandler):
    """As much of the Hub as an upload needs. The server holds `repos`, and a `fault` to answer commits with."""

    def log_message(self, *arguments):
        pass

    def reply(self, body, status=200):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    def do_GET(self):
        name = "/".join(self.path.split("?")[0].split("/")[3:5])
        if "whoami" in self.path:
            return self.reply({"name": "me"})
        repo = self.server.repos[name]
        return self.reply(
            {"id": name, "private": repo["private"], "siblings": [{"rfilename": x} for x in repo["files"]]}
        )

    def do_PUT(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        repo = self.server.repos["/".join(self.path.split("/")[3:5])]
        repo["private"] = asked.get("private", asked.get("visibility") != "public")
        self.reply({})

    def do_POST(self):
        body, name = self.rfile.read(int(self.headers["Content-Length"])), "/".join(self.path.split("/")[3:5])
        address = os.environ["HF_ENDPOINT"]
        if self.path.endswith("/repos/create"):
            asked = json.loads(body)
            name, private = f"{asked['organization']}/{asked['name']}", asked.get("visibility") == "private"
            self.server.repos.setdefault(name, {"private": private or asked.get("private", False), "files": {}})
            return self.reply({"url": f"{address}/{name}"})
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": x["path"], "uploadMode": "regular", "shouldIgnore": False} for x in files]}
            )
        if self.path.endswith("/validate-yaml") and re.search(r"license: (?!mit|apache-2.0)", body.decode()):
            return self.reply({"errors": [{"message": "license must be one of [apache-2.0, mit]"}]}, 400)
        if "/commit/" not in self.path:
            return self.reply({})
        if self.server.fault:
            return self.reply({"error": "No write access"}, 403) if self.server.fault == "refuse" else None
        entries = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        self.server.repos[name]["files"] |= {entry["path"]: base64.b64decode(entry["content"]) for entry in entries}
        return self.reply({"commitUrl": f"{address}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})


@pytest.fixture
def mock_hub(hub_socket, monkeypatch):
    server = ThreadingHTTPServer(hub_socket.getsockname(), Hub, bind_and_activate=False)
    server.socket.close()
    server.socket, server.repos, server.fault = hub_socket, {}, None
    server.server_activate()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    assert HfApi().endpoint == os.environ["HF_ENDPOINT"]
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    yield server
    server.shutdown()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_published_folder_runs_its_cards_snippet_without_this_package(trained, tmp_path):
    run, data, results = trained
    publish(run, to_dir=tmp_path / "shared")
    files = contents(tmp_path / "shared")
    assert {Path(name).suffix for name in files} == {".py", ".json", ".md", ".safetensors"} and "run.json" not in files
    assert not any(str(run.parent).encode() in text for text in files.values())
    card = ModelCard.load(tmp_path / "shared" / "README.md")
    scores = {x.metric_type: x.metric_value for x in card.data.eval_results if x.dataset_split == "test"}
    assert scores == pytest.approx(results["test"], abs=1e-4)

    picture = data / "test" / "down" / "0.png"
    script = "import sys; sys.modules.update(nuvit_hf=None, torchkbnufft=None)\n"
    script += "from PIL import Image; image = Image.open(sys.argv[1])\n"
    script += re.search("```python\n(.*?)```", card.text, re.DOTALL)[1] + "print(label, logits.softmax(1).max().item())"
    label, score = subprocess.check_output([sys.executable, "-c", script, picture], cwd=tmp_path, text=True).split()
    assert {"file": str(picture), "label": label, "score": pytest.approx(float(score), abs=1e-5)} == predict(
        run, picture
    )[0]


def test_a_card_says_what_it_is_told_and_follows_its_model(trained, tmp_path):
    about = {"license": "mit", "dataset": "me/stripes", "data": "Drawn by a script.", "limits": "Only stripes."}
    publish(trained[0], to_dir=tmp_path / "first", about=about)
    publish(tmp_path / "first", to_dir=tmp_path / "second")
    card = ModelCard.load(tmp_path / "second" / "README.md")
    assert (card.data.license, card.data.datasets) == ("mit", ["me/stripes"])
    for text in ("Drawn by a script.", "Only stripes.", 'checkpoint = "second"', "core-minutes"):
        assert text in card.text or (text == "core-minutes" and torch.accelerator.is_available())
    with pytest.raises(InputError, match="Did you mean license"):
        publish(trained[0], to_dir=tmp_path / "third", about={"licence": "mit"})


def test_an_upload_is_private_and_replaces_nothing_unasked(trained, mock_hub, tmp_path):
    run = trained[0]
    assert publish(run, repo="stripes").endswith("me/stripes")
    publish(run, to_dir=tmp_path / "stripes")
    repo, local = mock_hub.repos["me/stripes"], contents(tmp_path / "stripes")
    assert repo["private"] and repo["files"] == local | {"README.md": repo["files"]["README.md"]}
    with pytest.raises(InputError, match="already holds files"):
        publish(run, repo="me/stripes")
    publish(run, repo="me/stripes", overwrite=True)
    publish(run, repo="me/open", public=True)
    with pytest.raises(InputError, match="is public"):
        publish(run, repo="me/open", overwrite=True)


def test_public_opens_a_private_repository_once_the_upload_is_done(trained, mock_hub):
    publish(trained[0], repo="me/x")
    mock_hub.fault = "refuse"
    with pytest.raises(InputError):
        publish(trained[0], repo="me/x", public=True, overwrite=True)
    assert mock_hub.repos["me/x"]["private"]
    mock_hub.fault = None
    publish(trained[0], repo="me/x", public=True, overwrite=True)
    assert not mock_hub.repos["me/x"]["private"]


def test_a_licence_is_respelled_and_checked_before_a_repository_is_made(trained, mock_hub):
    with pytest.raises(InputError, match="refuses its card .*must be one of"):
        publish(trained[0], repo="me/x", about={"license": "mine"})
    assert not mock_hub.repos
    for typed, name in (("MIT", b"mit"), ("Apache 2.0", b"apache-2.0")):
        publish(trained[0], repo="me/x", about={"license": typed}, overwrite=True)
        assert b"license: " + name in mock_hub.repos["me/x"]["files"]["README.md"]


def test_push_to_hub_carries_the_same_code_and_weights(trained, mock_hub, tmp_path):
    model, processor = (
        kind.from_pretrained(trained[0]) for kind in (AutoModelForImageClassification, AutoImageProcessor)
    )
    model.push_to_hub("me/plain")
    processor.push_to_hub("me/plain")
    arguments = TrainingArguments(tmp_path / "out", hub_model_id="me/trainer", use_cpu=True)
    Trainer(model, arguments, processing_class=processor).push_to_hub()
    publish(trained[0], to_dir=tmp_path / "expected")
    expected = {name: text for name, text in contents(tmp_path / "expected").items() if name != "README.md"}
    for name in ("me/plain", "me/trainer"):
        files = mock_hub.repos[name]["files"]
        assert [key for key in expected if files.get(key) != expected[key]] in ([], ["config.json"])
        assert json.loads(files["config.json"]).items() >= json.loads(expected["config.json"]).items()


@pytest.mark.parametrize("fault", ["refuse", "hang up"])
def test_a_failed_upload_is_one_error_and_changes_nothing(trained, mock_hub, fault):
    before, mock_hub.fault = contents(trained[0]), fault
    with pytest.raises(InputError, match="me/x was not published" + (".*No write access" if fault == "refuse" else "")):
        publish(trained[0], repo="me/x")
    assert contents(trained[0]) == before and not mock_hub.repos["me/x"]["files"]


def test_publishing_needs_a_token_and_a_model(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "get_token", lambda: None)
    with pytest.raises(InputError, match="needs a Hugging Face token"):
        publish(trained[0], repo="me/x")
    with pytest.raises(InputError, match="is not a model"):
        publish(trained[1], to_dir=tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_fine_tuning_keeps_the_encoder_at_a_new_size_and_class_count(trained, classes, tmp_path):
    data = classes(tmp_path / "data", kinds=("aaa", "across", "down"))
    recipe = {"model": {"image_size": 24}, "training": {"epochs": 0.1, "learning_rate": 1e-9}, "calibrate": False}
    train(data, tmp_path / "run", recipe, from_model=trained[0])
    old, new = (AutoModelForImageClassification.from_pretrained(x) for x in (trained[0], tmp_path / "run"))
    torch.testing.assert_close(dict(new.nuvit.named_parameters()), dict(old.nuvit.named_parameters()))
    torch.testing.assert_close(new.classifier.weight[1:], old.classifier.weight)
    assert (new.config.image_size, new.config.num_shells) == (24, 18) and evaluate(tmp_path / "run", data)["count"] == 3
    with pytest.raises(InputError, match="changes the architecture"):
        train(data, tmp_path / "wide", {"model": {"hidden_size": 48}}, from_model=trained[0])


def test_onnx_agrees_with_the_processor_and_the_model(trained, tmp_path):
    run, data, _ = trained
    export(run, tmp_path / "model.onnx")
    session, files = onnxruntime.InferenceSession(tmp_path / "model.onnx"), sorted((data / "test").glob("*/*.png"))
    metadata = {name: json.loads(value) for name, value in session.get_modelmeta().custom_metadata_map.items()}
    images = (np.stack([read_image(path) for path in files])[:, None] / 255 - metadata["image_mean"]) / metadata[
        "image_std"
    ]
    scores = torch.tensor(session.run(None, {"pixel_values": images.astype(np.float32)})[0]).softmax(1).max(1)
    expected = predict(run, files)
    assert [metadata["classes"][number] for number in scores.indices] == [row["label"] for row in expected]
    np.testing.assert_allclose(scores.values, [row["score"] for row in expected], atol=1e-4)
    assert sys.prefix.encode() not in (tmp_path / "model.onnx").read_bytes()
