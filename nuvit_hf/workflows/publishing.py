"""`nuvit publish`: a model as a folder or Hub repository that loads without this package."""

from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi, ModelCard, get_token

from nuvit_hf.io.checkpoints import located
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.io.run_records import read_record
from nuvit_hf.report.model_card import About, model_card, moved_card
from nuvit_hf.train.saved_models import load_any_model
from nuvit_hf.train.settings_files import SettingsSource, read_settings


def publish(
    model: str | Path,
    *,
    repo: str | None = None,
    to_dir: str | Path | None = None,
    about: SettingsSource = None,
    public: bool = False,
    overwrite: bool = False,
) -> str:
    """Write weights, configs, card and code to a new folder, or to the Hub in one commit. Return where they went.

    Nothing else of a run goes with them: no optimiser state, report, images or paths.

    Args:
        repo: "owner/name", or a name under your own account. It is private unless `public`, which also
            makes an existing repository public.
        about: A YAML file or a mapping with the card's licence, credit, intended use and limits; see `About`.
        overwrite: Replace the model in a repository that already holds one.
    """
    if (repo is None) == (to_dir is None):
        raise InputError("Say where the model goes, with either --repo NAME or --to-dir DIR.")
    notes = None if about is None else read_settings(about, About, "about")
    if to_dir is not None:
        refuse_existing(Path(to_dir))
        with atomic_path(Path(to_dir)) as folder:
            write_model(model, folder, folder.name, notes)
        return str(to_dir)
    if get_token() is None:
        raise InputError("Publishing needs a Hugging Face token with write access. Run hf auth login, or set HF_TOKEN.")
    api = HfApi()
    with TemporaryDirectory() as scratch:
        try:
            name = str(repo) if "/" in str(repo) else f"{api.whoami()['name']}/{repo}"
            write_model(model, Path(scratch), name, notes)
            _check_card(Path(scratch, "README.md"), name)
            url = api.create_repo(name, private=not public, exist_ok=True)
            is_private = _check_destination(api, name, public, overwrite)
            api.upload_folder(repo_id=name, folder_path=scratch, commit_message="Publish the model")
            if public and is_private:  # last, so that a failed upload shows nothing
                api.update_repo_settings(name, private=False)
        except InputError:
            raise
        except Exception as error:  # the Hub client's errors share no base class
            raise InputError(
                f"{repo} was not published ({_reason(error)}). Check the name, your token's write access and your "
                "connection, then try again."
            ) from error
    return str(url)


def _reason(error: Exception) -> str:
    """Return the Hub's own words in one line. The client puts them below its first."""
    return " ".join(str(getattr(error, "server_message", None) or error).split()).rstrip(".") or type(error).__name__


def _check_card(card: Path, name: str) -> None:
    """Have the Hub check the card's metadata, before any repository is made."""
    try:
        ModelCard(card.read_text(encoding="utf-8", errors="replace")).validate()
    except ValueError as error:
        raise InputError(
            f"{name} was not published, since the Hub refuses its card ({_reason(error)}). Correct the --about file, "
            "or the top of the model's own README.md."
        ) from error


def _check_destination(api: HfApi, name: str, public: bool, overwrite: bool) -> bool:
    """Refuse to show or replace anything unasked, and tell whether the repository is private."""
    found = api.model_info(name)
    if not found.private and not public:
        raise InputError(
            f"{name} already exists and is public. Pass --public to publish there, or choose another name."
        )
    if not overwrite and any(file.rfilename != ".gitattributes" for file in found.siblings or []):
        raise InputError(f"{name} already holds files. Pass --overwrite to replace its model, or choose another name.")
    return bool(found.private)


def write_model(model: str | Path, folder: Path, name: str, about: About | None, with_code: bool = True) -> None:
    """Write a model, its processor and its card, which calls it `name`. Without `about`, its own card is kept."""
    network, processor = load_any_model(model)
    network.save_pretrained(folder, with_code=with_code)
    processor.save_pretrained(folder, with_code=with_code)
    own_card = Path(located(model), "README.md")
    if own_card.is_file() and about is None:
        card = moved_card(own_card.read_text(encoding="utf-8", errors="surrogateescape"), name)
    else:
        record = read_record(Path(model))
        card = model_card(
            name, network.config, processor, network.num_parameters(), record, about or About(), with_code
        )
    (folder / "README.md").write_text(card, encoding="utf-8", errors="surrogateescape")
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)
