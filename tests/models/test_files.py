"""Which files and keys hold a model's weights, in a directory and on the hub."""

import shutil

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from jobs import edit_weights, load_original
from safetensors.torch import load_file, save_file
from tiny import edit_json

from menobit.errors import MenobitError
from menobit.formats import FORMATS
from menobit.models.loading.files import INDEX_FILE, WEIGHTS_FILE, ModelFiles
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf import GgufTarget

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def sharded_save(tiny_model, tmp_path_factory):
    """Other weights than those of `mutable_model`."""
    directory = tmp_path_factory.mktemp("sharded")
    load_original(tiny_model(seed=1)).save_pretrained(directory, max_shard_size="300KB")
    return directory


@pytest.mark.parametrize(
    ("removed", "message"), [([], INDEX_FILE), ([INDEX_FILE], "without an index")]
)
def test_files_reject_single_file_beside_shards(
    mutable_model, sharded_save, publish, removed, message
):
    shutil.copytree(sharded_save, mutable_model, dirs_exist_ok=True, ignore=lambda *_: removed)
    with pytest.raises(MenobitError, match=f"two saves: {WEIGHTS_FILE}.*{message}.*00001-of"):
        PretrainedModelReader(publish(mutable_model))


def test_files_ignore_index_without_shards(mutable_model, sharded_save, publish):
    shutil.copy(sharded_save / INDEX_FILE, mutable_model)
    expected = load_file(mutable_model / WEIGHTS_FILE)[NORM]
    assert torch.equal(PretrainedModelReader(publish(mutable_model)).read_tensor(NORM), expected)


def test_files_allow_index_that_lists_single_file(mutable_model, publish):
    with edit_weights(mutable_model) as weights:
        expected = weights.pop(NORM)
    save_file({NORM: expected}, mutable_model / "rest.safetensors")
    (mutable_model / INDEX_FILE).write_text("{}")
    weight_map = dict.fromkeys(weights, WEIGHTS_FILE) | {NORM: "rest.safetensors"}
    edit_json(mutable_model / INDEX_FILE, weight_map=weight_map)
    assert torch.equal(PretrainedModelReader(publish(mutable_model)).read_tensor(NORM), expected)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model-00001-of-00009.safetensors"])
def test_reader_notes_files_of_another_save(mutable_model, sharded_save, tiny_model, name):
    (mutable_model / WEIGHTS_FILE).rename(mutable_model / name)
    shutil.copytree(sharded_save, mutable_model, dirs_exist_ok=True)
    source = PretrainedModelReader(mutable_model)
    [note] = source.notes
    assert name in note and str(mutable_model.parent) not in note
    assert torch.equal(source.read_tensor(NORM), load_file(tiny_model(seed=1) / WEIGHTS_FILE)[NORM])


def test_reader_rejects_transformers_weights_setting(mutable_model):
    edit_json(mutable_model / "config.json", transformers_weights="tuned.safetensors")
    with pytest.raises(MenobitError, match="transformers_weights"):
        PretrainedModelReader(mutable_model)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: f"module._orig_mod.{key}",
        lambda key: f"module.base_model.model.{key}",
        lambda key: key.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
)
def test_reader_strips_training_wrapper_names(mutable_model, tiny_model, wrap):
    expected = load_file(tiny_model() / WEIGHTS_FILE)
    save_file({wrap(key): values for key, values in expected.items()}, mutable_model / WEIGHTS_FILE)
    source = PretrainedModelReader(mutable_model)
    torch.testing.assert_close({name: source.read_tensor(name) for name in source.shapes}, expected)


def test_reader_rejects_tensor_stored_with_and_without_wrapper(mutable_model):
    with edit_weights(mutable_model) as weights:
        weights[f"_orig_mod.{NORM}"] = weights[NORM] + 1
    with pytest.raises(MenobitError, match=f"{NORM} is stored twice"):
        PretrainedModelReader(mutable_model).fetch_weights()


def test_reader_unties_differing_local_head_on_open(mutable_model):
    edit_json(mutable_model / "config.json", tie_word_embeddings=True)
    source = PretrainedModelReader(mutable_model)
    assert (source.head, source.config.tie_word_embeddings) == ("lm_head.weight", False)


def test_target_created_before_untying_refuses_to_write(mutable_model, hub, output):
    edit_json(mutable_model / "config.json", tie_word_embeddings=True)
    hub["someone/model", "main"] = mutable_model
    stale = GgufTarget(source := PretrainedModelReader("someone/model"))
    source.fetch_weights()
    with pytest.raises(MenobitError, match="ties its head"):
        stale.open_writer(output, dict.fromkeys(stale.matrices, FORMATS["f32"]))
    assert "lm_head.weight" in GgufTarget(PretrainedModelReader("someone/model")).matrices


@pytest.fixture
def cache_model(mutable_model, tmp_path, monkeypatch):
    """Return a function that caches the model, with a listing that has more files, if any."""
    repository, commit = tmp_path / "cache" / "models--someone--cached", "a" * 40
    shutil.copytree(mutable_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def write_listing(uncached):
        names = [*uncached, *(path.name for path in mutable_model.iterdir())]
        entry = TreeCacheEntry(size=1, blob_id=commit)
        write_tree_cache(str(repository), commit, dict.fromkeys(names, entry))

    return write_listing


@pytest.mark.parametrize("revision", [None, "a" * 40])
@pytest.mark.parametrize(
    "uncached",
    [
        None,
        ["original/tokenizer.model", "README.md", "tekken.json", "pytorch_model.bin.index.json"],
    ],
)
def test_cached_model_is_read_offline(cache_model, mutable_model, uncached, revision):
    if uncached:
        cache_model(uncached)
    source = PretrainedModelReader("someone/cached", revision)
    assert torch.equal(source.read_tensor(NORM), load_file(mutable_model / WEIGHTS_FILE)[NORM])
    assert source.card.is_unavailable == bool(uncached)


def test_cached_model_without_needed_file_is_refused_offline(cache_model):
    cache_model(["chat_template.json"])
    with pytest.raises(MenobitError, match=r"(?s)hub did not provide.*chat_template\.json"):
        PretrainedModelReader("someone/cached")


def test_further_files_are_fetched_by_glob(mutable_model, publish):
    (mutable_model / "2_Dense").mkdir()
    (mutable_model / "2_Dense" / "config.json").write_text("{}")
    files = ModelFiles(str(publish(mutable_model)))
    assert (expected := files.directory / "2_Dense" / "config.json") not in files.list_local_paths()
    assert files.fetch_files("*_Dense/*", "absent") == [expected]
    assert expected in files.list_local_paths()


def save_checkpoint(model, directory, step):
    checkpoint = shutil.copytree(model, directory / f"checkpoint-{step}")
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
        (checkpoint / name).write_text("never read")
    state = '{"best_model_checkpoint": "/elsewhere/checkpoint-90"}'
    (checkpoint / "trainer_state.json").write_text(state)
    return checkpoint


def test_trainer_output_selects_final_model_or_only_checkpoint(tiny_model, mutable_model):
    save_checkpoint(tiny_model(seed=1), mutable_model, 90)
    assert PretrainedModelReader(mutable_model).directory == mutable_model
    (mutable_model / WEIGHTS_FILE).unlink()  # some trainers save the config before training
    source = PretrainedModelReader(mutable_model)
    assert torch.equal(source.read_tensor(NORM), load_file(tiny_model(seed=1) / WEIGHTS_FILE)[NORM])
    assert source.notes == ["model has no final model, so checkpoint-90 is read."]


def test_trainer_output_with_several_checkpoints_names_last_and_best(tiny_model, tmp_path):
    for step in (90, 100):
        save_checkpoint(tiny_model(), tmp_path, step)
    with pytest.raises(MenobitError, match=r"last is \S+checkpoint-100, .*best.*checkpoint-90\.$"):
        PretrainedModelReader(tmp_path)


def test_sharded_training_state_names_its_consolidation(mutable_model):
    (mutable_model / WEIGHTS_FILE).unlink()
    (mutable_model / "global_step9").mkdir()
    (mutable_model / "global_step9" / "mp_rank_00_model_states.pt").touch()
    with pytest.raises(MenobitError, match=r"global_step9 .*zero_to_fp32"):
        PretrainedModelReader(mutable_model)
