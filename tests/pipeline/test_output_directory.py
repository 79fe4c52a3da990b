"""Output directories: overwriting, atomic commits, metadata files and supported models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from jobs import compute_kl, load_original, run_quantization, truncate_dataset
from tiny import ALL_FAMILIES, CORPUS, edit_json
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import menobit
from menobit import MenobitError
from menobit.models.loading.reader import PretrainedModelReader
from menobit.pipeline.output import DirectoryDestination
from menobit.pipeline.recipe import Recipe
from menobit.targets.model_directory import write_model_metadata


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def write_output(directory, weights=b"weights", overwrite=False):
    destination = DirectoryDestination(directory, overwrite)
    with destination.create_staging_path("run-id") as staging_path:
        (staging_path / "templates").mkdir()
        (staging_path / "templates" / "tools.jinja").write_text("")
        (staging_path / "model.safetensors").write_bytes(weights)
        destination.finalize_staging(staging_path, Recipe(), "card")
        destination.commit_output(staging_path)


def test_existing_output_is_replaced_only_with_overwrite(output_directory):
    output_directory.mkdir(mode=0o700)
    write_output(output_directory)
    with pytest.raises(MenobitError, match="--overwrite"):
        write_output(output_directory)
    (link := output_directory.with_name("link")).symlink_to(output_directory)
    write_output(link, b"new", overwrite=True)
    assert (output_directory / "model.safetensors").read_bytes() == b"new"
    assert output_directory.stat().st_mode & 0o777 == 0o700
    assert link.is_symlink()
    assert sorted(output_directory.parent.iterdir()) == [link, output_directory]


def test_macos_metadata_does_not_prevent_replacing(output_directory):
    output_directory.mkdir()
    (output_directory / ".DS_Store").touch()
    write_output(output_directory)
    for name in ("templates/.DS_Store", "._model.safetensors"):
        (output_directory / name).touch()
    write_output(output_directory, b"new", overwrite=True)
    assert (output_directory / "model.safetensors").read_bytes() == b"new"


@pytest.mark.parametrize("name", ["notes.txt", ".git/config", "templates/mine.jinja"])
def test_directory_with_user_file_is_never_replaced(output_directory, name):
    write_output(output_directory)
    (output_directory / name).parent.mkdir(exist_ok=True)
    (output_directory / name).write_text("mine")
    expected_tree = read_tree(output_directory.parent)
    with pytest.raises(MenobitError, match=f"holds {name}, which menobit did not write"):
        write_output(output_directory, overwrite=True)
    assert read_tree(output_directory.parent) == expected_tree


@pytest.mark.parametrize(
    "name", ["README.md", "templates/tools.jinja", "model.safetensors", "recipe.json"]
)
def test_edited_file_is_named_and_kept(output_directory, name):
    write_output(output_directory)
    DirectoryDestination(output_directory, True)  # an earlier check must not hide the edit
    path = output_directory / name
    if name == "recipe.json":
        edit_json(path, seed=1)
    else:
        path.write_text("edited!")
    expected_tree = read_tree(output_directory.parent)
    with pytest.raises(MenobitError, match=f"{name} was edited"):
        write_output(output_directory, overwrite=True)
    assert read_tree(output_directory.parent) == expected_tree


def test_symlinked_file_is_kept_and_deleted_file_is_rewritten(output_directory):
    write_output(output_directory)
    card_path = output_directory / "README.md"
    card_path.symlink_to(card_path.rename(output_directory.with_name("card")))
    with pytest.raises(MenobitError, match=r"README\.md was edited"):
        write_output(output_directory, overwrite=True)
    card_path.unlink()
    write_output(output_directory, overwrite=True)
    assert card_path.read_text() == "card"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_directory_with_older_recipe_is_never_replaced(output_directory, version):
    write_output(output_directory)
    files = json.loads((output_directory / "recipe.json").read_text())["files"]
    shutil.copyfile(
        Path(__file__).with_name(f"recipe-v{version}.json"), output_directory / "recipe.json"
    )
    edit_json(output_directory / "recipe.json", files=files)
    expected_tree = read_tree(output_directory.parent)
    with pytest.raises(MenobitError, match=r"README\.md.*(no checksum|did not write)"):
        write_output(output_directory, overwrite=True)
    assert read_tree(output_directory.parent) == expected_tree


def test_replacement_is_private_while_staged_and_keeps_modes(output_directory):
    write_output(output_directory)
    (output_directory / "model.safetensors").chmod(0o600)
    modes = {path: path.stat().st_mode for path in [output_directory, *output_directory.rglob("*")]}
    destination = DirectoryDestination(output_directory, overwrite=True)
    with destination.create_staging_path("run-id") as staging_directory:
        assert staging_directory.stat().st_mode & 0o077 == 0
    write_output(output_directory, b"new", overwrite=True)
    assert {path: path.stat().st_mode for path in modes} == modes


def test_inputs_other_models_and_current_directory_are_never_replaced(
    mutable_model, output_directory, monkeypatch
):
    def assert_refused(output, message, **options):
        with pytest.raises(MenobitError, match=message):
            menobit.plan(mutable_model, output, runtime="vllm", overwrite=True, **options)

    assert_refused(mutable_model, "menobit did not write")
    assert_refused(mutable_model.parent, "menobit did not write")
    assert_refused(mutable_model / "model.safetensors", "not a directory")
    assert_refused(output_directory.with_suffix(".gguf"), "and not a GGUF")
    assert_refused(output_directory.with_name("caf\udce9"), "UTF-8")
    write_output(output_directory)
    assert_refused(output_directory, "inputs", recipe=output_directory / "recipe.json")
    assert_refused(output_directory, "inputs", calibration=output_directory / "README.md")
    assert_refused(output_directory, "absent.txt cannot be read", calibration="absent.txt")
    monkeypatch.chdir(output_directory)
    assert_refused(".", "current directory")


def test_failed_rename_restores_previous_output(output_directory, monkeypatch):
    write_output(output_directory)
    expected_tree, rename = read_tree(output_directory.parent), Path.rename

    def interrupt_before_commit(path, target):
        if path.suffix == ".partial":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupt_before_commit)
    with pytest.raises(KeyboardInterrupt):
        write_output(output_directory, b"new", overwrite=True)
    assert read_tree(output_directory.parent) == expected_tree


def test_interrupt_after_rename_leaves_only_new_output(output_directory, monkeypatch):
    write_output(output_directory)
    rename = Path.rename

    def interrupt_after_commit(path, target):
        rename(path, target)
        if path.suffix == ".partial":
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupt_after_commit)
    with pytest.raises(KeyboardInterrupt):
        write_output(output_directory, b"new", overwrite=True)
    assert list(output_directory.parent.iterdir()) == [output_directory]
    assert (output_directory / "model.safetensors").read_bytes() == b"new"


def test_max_kl_search_leaves_one_directory(tiny_model, output_directory):
    result = run_quantization(tiny_model(), output_directory, runtime="vllm", max_kl=0.01)
    assert result.score.kl <= 0.01
    assert list(output_directory.parent.iterdir()) == [output_directory]


def test_tokenizer_templates_and_settings_are_copied_with_card(mutable_model, output_directory):
    model = shutil.move(mutable_model, mutable_model.with_name("my`model <b>"))
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates" / "tools.jinja").write_text("{{ tools }}")
    (model / "tokenizer_notes.txt").write_text("private")
    edit_json(model / "generation_config.json", do_sample=False)  # which transformers will not save
    result = run_quantization(model, output_directory, runtime="vllm", format="int8-g32")
    copied, original = (AutoTokenizer.from_pretrained(path) for path in (output_directory, model))
    assert copied.chat_template == original.chat_template and "tools" in copied.chat_template
    assert copied("The 12345 rivière").input_ids == original("The 12345 rivière").input_ids
    assert GenerationConfig.from_pretrained(output_directory) == GenerationConfig.from_pretrained(
        model
    )
    card = (output_directory / "README.md").read_text()
    for expected in ("`` my`model <b> ``", "14 `int8-g32`", f"| all | {result.score.kl:.4f} |"):
        assert expected in card
    for content in filter(None, read_tree(output_directory).values()):
        assert content != b"private" and str(model.parent).encode() not in content
    assert json.loads(result.recipe_path.read_text())["runtime"] == "vllm"


@pytest.mark.sampled(3)
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_reported_kl_matches_transformers_for_each_family(tiny_model, output_directory, family):
    options = (
        {"runtime": "vllm", "kv_cache": "fp8"} if family != "gpt2" else {"arithmetic": "exact"}
    )
    plan = truncate_dataset(
        menobit.plan(
            tiny_model(family), output_directory, format="int8-g32", effort="fast", **options
        )
    )
    result = menobit.run(plan)
    ids = torch.tensor(plan.dataset.held_out["prose"])
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    reloaded = AutoModelForCausalLM.from_pretrained(output_directory, **options).requires_grad_(
        False
    )
    expected_kl = compute_kl(
        load_original(tiny_model(family))(ids).logits, reloaded(ids).logits.detach()
    )
    assert 0.02 > result.domains["prose"].kl == pytest.approx(expected_kl, rel=0.03)
    assert AutoTokenizer.from_pretrained(output_directory)(CORPUS) == plan.source.tokenizer(CORPUS)
    for content in read_tree(output_directory).values():
        assert str(tiny_model(family).parent).encode() not in content


def test_generation_settings_in_older_config_are_copied(mutable_model, output_directory):
    (mutable_model / "generation_config.json").unlink()
    edit_json(mutable_model / "config.json", do_sample=True, temperature=0.6)
    write_model_metadata(
        PretrainedModelReader(mutable_model), output_directory, torch.float32, None
    )
    copied = GenerationConfig.from_pretrained(output_directory)
    assert (copied.do_sample, copied.temperature) == (True, 0.6)
    assert copied.to_diff_dict() == load_original(mutable_model).generation_config.to_diff_dict()


def test_unsupported_model_type_is_refused_without_weights(
    tiny_model, mutable_model, output_directory, monkeypatch
):
    edit_json(mutable_model / "config.json", model_type="hrm_text")
    monkeypatch.delattr(PretrainedModelReader, "fetch_weights")
    for runtime in ("vllm", "torch"):
        with pytest.raises(MenobitError, match="type 'hrm_text'"):
            menobit.plan(mutable_model, output_directory, runtime=runtime)
    with pytest.raises(MenobitError, match="type 'gpt2'"):
        menobit.plan(tiny_model("gpt2"), output_directory, runtime="vllm")


@pytest.mark.parametrize("option", [{"activations": "int8"}, {"tensor_parallel": 2}])
def test_setting_of_another_runtime_is_refused(tiny_model, output, option):
    with pytest.raises(MenobitError, match=r"does not apply to a model for llama\.cpp"):
        menobit.plan(tiny_model(), output, **option)
