"""The general speaker and other people's adapters through the commands, on tiny random models."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as hf

import refgen
from refgen.cli.main import main
from refgen.data.dataset import Dataset
from refgen.decoding import Greedy
from refgen.errors import RefgenError
from refgen.features.cache import FeatureCache
from refgen.features.hub import load_whole
from refgen.features.model_files import base_of
from refgen.runs.checkpoint import Model
from refgen.runs.export_adapter import write_adapter
from refgen.runs.export_config import BUNDLED
from refgen.runs.folder import Run
from refgen.text import FIRST_WORD
from support import cluster
from support.cluster import assert_same_run, column
from support.families import BOXES, LISTED, noisy_photos, photo_blocks, save_family, tuned
from support.vision_language import save_tiny

peft = pytest.importorskip("peft", reason="needs refgen[vlm]")
pytestmark = pytest.mark.system

SHORT = [
    *("--trainer.max_epochs=1", "--trainer.limit_train_batches=2", "--trainer.limit_val_batches=1"),
    *("--data.batch_size=2", "--validation.meteor=false", "--trainer.precision=32", "--trainer.accelerator=cpu"),
]
SMALL = ["--speaker.lora_rank=2", "--speaker.max_length=5"]
BOX = ["--box", 2, 1, 20, 30]
REWARD = """
def varied(texts, examples):
    return [sum(map(ord, text)) % 7 + example.image.width / 100 for text, example in zip(texts, examples)]
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A data set of twelve referents, and the two runs of a pipeline on a Qwen2.5-VL."""
    root = tmp_path_factory.mktemp("general")
    (root / "photos").mkdir()
    rows = []
    for split in ("train", "val"):
        for number, (photo, box) in enumerate(zip(noisy_photos(), BOXES, strict=True)):
            name = f"{split}{number}.png"
            (photo if split == "train" else photo.rotate(180)).save(root / "photos" / name)
            common = {"image": name, "split": split, "category": "thing"}
            rows.append({**common, "box": box, "expression": "the left man"})
            rows.append({**common, "box": [0, 0, 9, 9], "expression": "small red square"})
    (root / "rows.json").write_text(json.dumps(rows))
    (root / "reward.py").write_text(REWARD)
    assert main(["prepare", str(root / "rows.json"), f"--images={root / 'photos'}", f"--out={root / 'data'}"]) == 0
    model = save_family(root / "qwen", "qwen2_5_vl")
    flags = [f"--data={root / 'data'}", "--speaker.kind=vlm", f"--backbone={model}", "--data.min_count=1"]
    assert main(["pipeline", "mrt", f"--root={root}", *flags, *SMALL, *SHORT]) == 0
    return root


@pytest.fixture(scope="module")
def run(root):
    return Run(root / "runs/data/qwen/vlm")


@pytest.fixture(scope="module")
def photo(root):
    return root / "photos/train0.png"


def train_vlm(root, backbone, out):
    data = [f"--data={root / 'data'}", "--data.min_count=1"]
    return ["train", "vlm", *data, f"--backbone={backbone}", f"--out={out}", *SMALL, *SHORT]


def test_the_pipeline_stores_no_features_and_only_the_adapter(root, run):
    cache = FeatureCache.open(Dataset.open(root / "data"), "qwen")
    assert cache.index_only
    assert cache.block("regions").values.shape == (12, 1)
    for trained_run in (run, Run(root / "runs/data/qwen/vlm-mrt")):
        assert trained_run.scores_file("val", "greedy").is_file()
        content = torch.load(trained_run.last)
        assert content["refgen"]["speaker"]["show"] == "text"
        assert [name for name in content["state_dict"] if "lora_" not in name] == ["speaker.frozen_digest"]


@pytest.mark.parametrize(
    "recipe",
    [
        "reinforce --strategy.shaping=true",
        "scst --strategy.baseline=greedy",
        "rloo --strategy.entropy=0.1",
        "grpo --strategy.kl=0.1",
        "dpo",
        "mrt --strategy.search=sampling",
    ],
)
def test_every_sequence_strategy_learns_from_a_reward_that_reads_the_photo(cli, root, run, tmp_path, recipe):
    reward = [f"--plugins={root / 'reward.py'}", "--strategy.reward=reward.varied+cider", "--strategy.alpha=1"]
    said = cli("train", *recipe.split(), "--init_from", run.path, "--out", tmp_path, *reward, *SHORT)
    assert "Training will need about" in said.err
    assert column(Run(tmp_path), "train/gradient_norm")[0] > 0


def test_a_listener_on_other_features_rewards_it_and_every_decoder_runs(cli, root, run, tmp_path):
    cli("extract", root / "data", "--backbone=thumbnail")
    data = [f"--data={root / 'data'}", "--data.min_count=1"]
    cli("train", "listener", *data, "--backbone=thumbnail", "--out", tmp_path / "listener", *SHORT)
    reward = f"--strategy.reward=listener({tmp_path / 'listener'})"
    cli("train", "mrt", "--init_from", run.path, "--out", tmp_path / "mrt", reward, *SHORT)
    for decoder in (["--beam=2", "--rerank", tmp_path / "listener"], ["--mbr=2"], ["--pragmatic=0.7"]):
        assert cli.json("evaluate", tmp_path / "mrt", *decoder, "--no-meteor")["referents"] == 6


def test_a_crashed_run_resumes_exactly(cli, run, tmp_path):
    command = ["train", "scst", "--init_from", run.path, *SHORT, "--trainer.limit_train_batches=3"]
    command += ["--checkpoints.minutes=0", "--out"]
    with cluster.at_step(2, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        cli(*command, tmp_path / "broken")
    assert "Resuming" in cli(*command, tmp_path / "broken").err
    cli(*command, tmp_path / "whole")
    assert_same_run(Run(tmp_path / "broken"), Run(tmp_path / "whole"))


def test_two_ranks_train_as_one_process_does(cli, root, tmp_path):
    cli(*train_vlm(root, root / "qwen", tmp_path / "one"))
    cli(*train_vlm(root, root / "qwen", tmp_path / "two"), "--trainer.devices=2")
    one, two = (column(Run(tmp_path / name), "train/gradient_norm") for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3)


def test_frozen_weights_follow_the_precision_of_training_and_are_loaded_once(cli, run, tmp_path, monkeypatch):
    loads = []
    load = hf.AutoModelForImageTextToText.from_pretrained
    monkeypatch.setattr(
        hf.AutoModelForImageTextToText,
        "from_pretrained",
        lambda *args, **kwargs: loads.append(1) or load(*args, **kwargs),
    )
    cli("train", "grpo", "--init_from", run.path, "--out", tmp_path / "full", *SHORT)
    assert len(loads) == 1
    cli("train", "grpo", "--init_from", run.path, "--out", tmp_path / "half", *SHORT, "--trainer.precision=bf16-mixed")
    speaker = Model.open(Run(tmp_path / "half")).speaker
    kinds = {(weight.requires_grad, weight.dtype) for weight in speaker.parameters()}
    assert kinds == {(False, torch.bfloat16), (True, torch.float32)}


def test_describe_says_what_evaluate_said_for_a_run_and_a_published_model(cli, root, run, tmp_path):
    dataset = Dataset.open(root / "data")
    files = {run.path: run.predictions_file("val", "greedy")}
    for suffix in ("", "+box", "+crop"):
        name = f"{root / 'qwen'}{suffix}"
        files[name] = tmp_path / f"said{suffix}.json"
        cli("evaluate", name, "--data", dataset.path, "--no-meteor", "--out", files[name])
    answers = set()
    for name, file in files.items():
        describer = refgen.load(name)
        stored = {row["ref_id"]: row["sent"] for row in json.loads(file.read_text())["predictions"]}
        answers.add(tuple(stored.values()))
        for referent in dataset.split("val")[:2]:
            image = dataset.images / dataset.annotations.photos[referent.image_id].file_name
            box = dataset.annotations.regions[referent.object_id].box
            assert describer.describe(image, [box], beam=1)[0][0].text == stored[referent.ref_id]
    assert len(answers) == len(files)


def test_a_replaced_photo_is_noticed(cli, root, run, tmp_path):
    file = root / "photos/train1.png"
    content = file.read_bytes()
    try:
        noisy_photos()[1].rotate(90).save(file)
        assert "other photos" in cli.refuses("train", "scst", "--init_from", run.path, "--out", tmp_path, *SHORT)
    finally:
        file.write_bytes(content)


def test_evaluate_reads_a_replaced_photo(cli, root, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = shutil.copytree(root / "photos", tmp_path / "photos")
    data = tmp_path / "data"
    cli("prepare", root / "rows.json", "--images", photos, "--out", data)
    models = [shutil.copytree(run.path, tmp_path / "run"), root / "qwen"]

    def signatures():
        return {cli.json("evaluate", model, "--data", data, "--no-meteor")["signature"] for model in models}

    before = signatures()
    noisy_photos()[1].rotate(90).save(photos / "val1.png")
    assert not signatures() & before
    for folder in (tmp_path / "run/predictions", tmp_path / "predictions/data/qwen"):
        said = [json.loads(file.read_text())["predictions"] for file in folder.glob("*.json")]
        assert len(said) == 2
        assert said[0] != said[1]


def test_what_needs_features_is_refused(cli, root, run, tmp_path):
    data = [f"--data={root / 'data'}", f"--backbone={root / 'qwen'}", "--data.min_count=1"]
    assert "only the speaker vlm" in cli.refuses("train", "mle", *data, "--out", tmp_path / "lstm")
    words = ["pipeline", "mrt", *data, "--speaker.kind=vlm", "--strategy.reward=listener", "--root", tmp_path]
    assert "no features to train a listener on" in cli.refuses(*words)
    words = ["train", "mrt", "--init_from", run.path, "--out", tmp_path / "mrt"]
    assert "follows the backbone" in cli.refuses(*words, "--speaker.show=crop")
    assert "Use the seed model's backbone" in cli.refuses(*words, f"--backbone={root / 'qwen'}+crop")


@pytest.fixture(scope="module")
def adapted(root):
    """A SmolVLM, someone's adapter on it without a processor, and the two merged."""
    folder = root / "adapted"
    base = save_tiny(folder / "base")
    config = peft.LoraConfig(r=3, lora_alpha=5, lora_dropout=0.5, init_lora_weights=False, target_modules=["v_proj"])
    model = peft.get_peft_model(hf.AutoModelForImageTextToText.from_pretrained(base), config)
    model.peft_config["default"].base_model_name_or_path = "base"
    model.save_pretrained(folder / "theirs", save_embedding_layers=False)
    model.merge_and_unload().save_pretrained(folder / "bare")
    shutil.copytree(base, folder / "merged")
    shutil.copy(folder / "bare/model.safetensors", folder / "merged")
    return folder


def test_an_adapter_says_what_the_merged_model_says_on_either_engine(adapted, photo):
    def said(name):
        return refgen.load(adapted / name).describe(photo, [BOXES[0]], beam=1)[0][0]

    theirs = said("theirs")
    for name, tolerance in (("merged+general", 1e-3), ("merged", 0.1)):  # The cached engine rounds to float16.
        assert said(name) == (theirs.text, pytest.approx(theirs.probability, rel=tolerance, abs=0))
    assert said("base").text != theirs.text


def test_an_adapter_may_hold_its_bases_config_and_chooses_no_import(adapted, photo):
    folder = shutil.copytree(adapted / "theirs", adapted / "odd")
    shutil.copy(adapted / "base/config.json", folder)
    settings = json.loads((folder / "adapter_config.json").read_text())
    settings |= {"megatron_config": {"layers": 1}, "megatron_core": "no_such_module"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    assert refgen.load(folder).describe(photo, BOXES[:1]) == refgen.load(adapted / "theirs").describe(photo, BOXES[:1])


def edit_json(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def test_transformers_is_never_left_to_load_an_adapter(cli, adapted, photo):
    """It would import whichever module the adapter's settings name."""
    lower = shutil.copytree(adapted / "theirs", adapted / "lower")
    shutil.copy(adapted / "base/config.json", lower)
    upper = shutil.copytree(adapted / "theirs", adapted / "upper")
    edit_json(upper / "adapter_config.json", base_model_name_or_path="lower")
    assert "which is an adapter too" in cli.refuses("describe", upper, photo, *BOX)
    with pytest.raises(RefgenError, match="is an adapter, and this needs a whole model"):
        load_whole("AutoModel", str(adapted / "theirs"))

    edit_json(lower / "adapter_config.json", base_model_name_or_path="lower")
    assert "which is an adapter too" in cli.refuses("describe", lower, photo, *BOX)

    folder = shutil.copytree(adapted / "base", adapted / "audio")
    other_model = {"audio_tokenizer_class": "AutoModel", "audio_tokenizer_name_or_path": str(adapted / "theirs")}
    edit_json(folder / "processor_config.json", audio_tokenizer=other_model)
    assert "would load another model" in cli.refuses("describe", folder, photo, *BOX)


def test_an_adapter_on_hugging_face_stays_one_once_its_config_is_downloaded(tmp_path, monkeypatch):
    commit = "a" * 40
    snapshot = tmp_path / "models--someone--adapter/snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (snapshot / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "someone/base"}))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert str(base_of(f"someone/adapter@{commit}")) == "someone/base"


def test_an_incomplete_folder_is_explained(cli, adapted, photo, tmp_path):
    assert "without its processor" in cli.refuses("describe", adapted / "bare", photo, *BOX)
    alone = shutil.copytree(adapted / "theirs", tmp_path / "alone")
    assert "names the base model base, which is not here" in cli.refuses("describe", alone, photo, *BOX)
    both = shutil.copytree(adapted / "base", shutil.copytree(alone, tmp_path / "both"), dirs_exist_ok=True)
    assert "both a whole model and an adapter" in cli.refuses("describe", both, photo, *BOX)
    save_tiny(tmp_path / "base", "llava")
    assert "does not fit its base model" in cli.refuses("describe", alone, photo, *BOX)


def test_the_cached_engine_stores_only_the_grid_that_it_reads(cli, root, adapted, tmp_path):
    data = shutil.copytree(root / "data", tmp_path / "data")
    flags = [f"--backbone={adapted / 'base'}", "--data.min_count=1", *SMALL, *SHORT]
    assert "Training will need about" in cli("pipeline", "vlm", "--data", data, "--root", tmp_path, *flags).err
    assert FeatureCache.open(Dataset.open(data), "base").block("patches").values.shape[1] == 4
    cli("extract", data, "--backbone", adapted / "base", "--name=whole")
    transformer = ["train", "transformer", "--data", data, "--backbone=base", "--out", tmp_path / "transformer"]
    assert "only the 2×2 patches" in cli.refuses(*transformer)
    cli(*transformer, "--speaker.patches=true", "--data.min_count=1", *SHORT)
    seed_run = tmp_path / "runs/data/base/vlm"
    cli("train", "scst", "--init_from", seed_run, "--backbone=whole", "--out", tmp_path / "scst", *SHORT)

    file = Run(seed_run).predictions_file("val", "greedy")
    expected = json.loads(file.read_text())["predictions"]
    file.unlink()
    other_data = shutil.copytree(root / "data", tmp_path / "other")
    cli("extract", other_data, "--backbone", adapted / "base")
    assert FeatureCache.open(Dataset.open(other_data), "base").block("patches").values.shape[1] > 4
    cli("evaluate", seed_run, "--data", other_data, "--no-meteor")
    assert json.loads(file.read_text())["predictions"] == expected

    cli("extract", data, "--backbone", adapted / "base", "--name=coarse", "--grid=1")
    words = ["train", "scst", "--init_from", seed_run, "--backbone=coarse", "--out", tmp_path / "coarse"]
    assert "holds other features" in cli.refuses(*words)


WITHOUT_REFGEN = """
import json, os, sys
from PIL import Image
answers = []
for folder, code, photos, boxes in json.load(sys.stdin):
    os.chdir(folder)
    names = {}
    exec(code, names)
    answers.append([names["describe"](Image.open(photo), *box) for photo, box in zip(photos, boxes)])
assert "refgen" not in sys.modules
print(json.dumps(answers))
"""


def test_exported_adapters_give_the_same_text_without_refgen(cli, root, run, adapted, tmp_path):
    photos = [str(root / f"photos/train{number}.png") for number in range(len(BOXES))]
    cli(*train_vlm(root, adapted / "theirs", tmp_path / "further"))
    assert Model.open(Run(tmp_path / "further")).speaker.model.peft_config["default"].r == 3
    speakers = {}
    readmes = {}
    for source in (run.path, tmp_path / "further"):
        export = tmp_path / f"export-{source.name}"
        cli("export", source, "--out", export)
        assert not any(str(root).encode() in file.read_bytes() for file in export.rglob("*") if file.is_file())
        expected = cli.json("describe", source, photos[0], *BOX)
        assert cli.json("describe", export, photos[0], *BOX) == expected
        assert cli.json("describe", export / "adapter", photos[0], *BOX) == expected
        speakers[export] = Model.open(Run(source)).speaker
        readmes[export] = (export / "README.md").read_text()
    for family, suffix in (*((family, "") for family in LISTED), ("gemma3", "+crop")):
        export = tmp_path / f"{family}{suffix}"
        speakers[export] = tuned(save_family(export / BUNDLED, family), suffix)
        readmes[export] = write_adapter(speakers[export], export)

    codes = {folder: re.findall(r"```python\n(.*?)```", text, re.DOTALL)[-1] for folder, text in readmes.items()}
    jobs = json.dumps([[str(folder), code, photos, BOXES] for folder, code in codes.items()])
    process = subprocess.run([sys.executable, "-c", WITHOUT_REFGEN], input=jobs, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for speaker, theirs in zip(speakers.values(), json.loads(process.stdout), strict=True):
        tokenizer = speaker.tokenizer
        ours = Greedy()(speaker.unroll(photo_blocks()))[:, 0].tolist()
        model_ids = [[tokenizer.ordinary[token - FIRST_WORD] for token in row if token >= FIRST_WORD] for row in ours]
        assert theirs == [tokenizer.processor.decode(ids).strip() for ids in model_ids]
