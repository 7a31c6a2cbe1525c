"""The general speaker against transformers itself, on tiny random models of many families."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers as hf
from PIL import Image

from refgen.batches.pixels import unpack_photos
from refgen.batches.tokens import with_end
from refgen.decoding import Beam, Greedy, Policy
from refgen.errors import RefgenError
from refgen.models import Speaker
from refgen.speakers.general import showing
from refgen.speakers.general.adapters import save_adapter
from refgen.speakers.general.prompting import Prompter
from refgen.speakers.general.speaker import GeneralSpeaker, check_model
from refgen.speakers.pretrained.frozen import import_peft, sharing_frozen_weights
from refgen.speakers.pretrained.needs import estimate
from refgen.speakers.seed_model import SeedModel
from refgen.speakers.unrolling import Scored
from refgen.strategies import MLE, MinimumRisk
from refgen.testing import check_speaker
from refgen.text import END, FIRST_WORD, PAD, Vocabulary
from support import world
from support.families import LENGTH, LISTED, UNLISTED, config_of, photo_blocks, save_family, tuned
from support.vision_language import trained

pytestmark = pytest.mark.system

ANSWERS = [["the left man", "red"], ["blue square", "the left man"], ["small", "small green circle on the right"]]
every_family = pytest.mark.parametrize("family", [*LISTED, *UNLISTED])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda family: str(root / family) if (root / family).exists() else save_family(root / family, family)


@pytest.fixture(scope="module")
def features():
    return photo_blocks()


def answers_of(speaker):
    rows = [[torch.tensor(speaker.tokenizer.encode(text)) for text in texts] for texts in ANSWERS]
    return torch.stack([torch.stack([with_end(ids, LENGTH) for ids in row]) for row in rows])


def own_log_probs(speaker, inputs, tokens):
    """One answer's log-probabilities from one forward pass over its prompt and itself, with no cache or padding."""
    tokenizer = speaker.tokenizer
    tokens = tokens[tokens != PAD].tolist()
    ids = [tokenizer.ends if token == END else [tokenizer.ordinary[token - FIRST_WORD]] for token in tokens]
    said = torch.tensor([[choices[0] for choices in ids]])
    inputs = dict(inputs)
    if "decoder_input_ids" in inputs:
        added = {"decoder_input_ids": said}
    else:
        added = {name: torch.zeros_like(said) for name in inputs if name.endswith("type_ids")}
        added |= {"input_ids": said, "attention_mask": torch.ones_like(said)}
    inputs |= {name: torch.cat([inputs[name], more], dim=1) for name, more in added.items()}
    rows = speaker.model(**inputs, use_cache=False).logits[0, -len(ids) - 1 : -1].log_softmax(1)
    return torch.stack([row[choices].logsumexp(0) for row, choices in zip(rows, ids, strict=True)])


def gradient(speaker, value):
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, trained(speaker))])


@pytest.mark.parametrize(
    ("family", "suffix"),
    [
        *((family, "") for family in (*LISTED, *UNLISTED)),
        ("qwen3_vl", "+crop"),
        ("gemma3", "+crop"),
        ("llava", "+text"),
    ],
)
def test_a_batch_has_the_log_probabilities_gradient_and_greedy_text_of_transformers(saved, features, family, suffix):
    speaker = tuned(saved(family), suffix)
    tokenizer = speaker.tokenizer
    answers = answers_of(speaker)
    unrolling = speaker.unroll(features)
    greedy = Greedy()(unrolling)[:, 0]
    ours = unrolling.score(answers)[0].chosen()

    total = 0
    for row, (photo, corners) in enumerate(zip(*unpack_photos(features), strict=True)):
        inputs = speaker.inputs([photo], [corners])
        for column, tokens in enumerate(answers[row]):
            expected = own_log_probs(speaker, inputs, tokens)
            torch.testing.assert_close(ours[row, column, : len(expected)], expected, atol=1e-4, rtol=0)
            total = total + expected.sum()
        output = speaker.model.generate(
            **inputs, generation_config=tokenizer.greedy_decoding(), forced_eos_token_id=None
        )
        said = output[0, inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1] :].tolist()
        words = [model_id for model_id in said if model_id not in tokenizer.ends]
        assert greedy[row][greedy[row] >= FIRST_WORD].tolist() == tokenizer.to_refgen_ids(words)
    torch.testing.assert_close(gradient(speaker, ours.sum()), gradient(speaker, total), atol=1e-3, rtol=1e-3)


@every_family
def test_the_contract(saved, features, family):
    check_speaker(GeneralSpeaker, config_of(saved(family), max_length=3), features)


@every_family
def test_mle_and_mrt_take_a_step_after_one_pass_over_the_photos(saved, features, family):
    speaker = tuned(saved(family))
    batch, context = world(ANSWERS, max_length=LENGTH)
    context = type(context).of(speaker.tokenizer, context.lexicon, context.references, None)
    batch = replace(batch, features=features, targets=answers_of(speaker))
    passes = []
    speaker.model.register_forward_pre_hook(
        lambda _, __, given: passes.append("pixel_values" in given), with_kwargs=True
    )
    for strategy in (MLE(), MinimumRisk(3, search=Beam(3))):
        strategy.bind(speaker, context)
        passes.clear()
        step = gradient(speaker, strategy.loss(batch))
        assert step.isfinite().all()
        assert step.norm() > 0
        assert passes.count(True) == 1


@pytest.mark.parametrize("policy", [Policy(), Policy(0.7, top_k=20)])
def test_scores_in_slices_equal_whole_rows(saved, features, policy, monkeypatch):
    monkeypatch.setattr("refgen.speakers.general.head._LOGITS_PER_SLICE", 1000)
    speaker = tuned(saved("qwen3_vl"))
    answers = answers_of(speaker)
    answers[1, 0] = PAD
    (scored,) = speaker.unroll(features).score(answers)
    columns = torch.tensor([END, 17, 40])
    results = [policy.log_probs(scored), policy.entropies(scored), scored.read(columns)]
    assert "rows" not in vars(scored)
    whole = Scored(scored.rows, scored.index, answers)
    torch.testing.assert_close(results, [policy.log_probs(whole), policy.entropies(whole), whole.read(columns)])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "florence2"])
def test_checkpointing_keeps_less_and_changes_no_gradient(saved, features, family):
    def step(**settings):
        speaker = tuned(saved(family), **settings)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes) or tensor, lambda x: x):
            (scored,) = speaker.unroll(features).score(answers_of(speaker))
        return gradient(speaker, scored.chosen().sum()), sum(kept)

    plain, plain_bytes = step()
    checkpointed, checkpointed_bytes = step(gradient_checkpointing=True)
    torch.testing.assert_close(checkpointed, plain, atol=1e-4, rtol=1e-4)
    assert checkpointed_bytes < plain_bytes / 3


def storages(*speakers):
    tensors = [tensor for speaker in speakers for tensor in (*speaker.parameters(), *speaker.buffers())]
    frozen = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel() > 8]
    return {tensor.data_ptr(): tensor.nbytes for tensor in frozen}


def test_frozen_weights_cost_two_bytes_once_for_a_run_its_seed_model_and_its_kl_term(saved, features):
    model = saved("qwen3_vl")
    with sharing_frozen_weights():
        seed_model, speaker = (tuned(model, frozen_precision="bfloat16") for _ in range(2))
    reference = SeedModel.copy_of(speaker)
    published = hf.AutoModelForImageTextToText.from_pretrained(model).num_parameters()
    adapter = sum(weight.nbytes for weight in trained(speaker))
    assert sum(storages(seed_model, speaker, reference.speaker).values()) == 2 * published + 3 * adapter

    answers = answers_of(speaker)
    before = speaker.unroll(features).score(answers)[0].chosen()
    exact = tuned(model).unroll(features).score(answers)[0].chosen()
    assert 0 < (before - exact).abs().mean() < 0.2
    with torch.no_grad():
        for weight in trained(speaker):
            weight.zero_()
    torch.testing.assert_close(reference.score(features, answers)[0].chosen(), before)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen2_5_vl", "at [12, 6, 24, 24] in"),  # Its processor resizes the photo to 48×24.
        ("qwen3_vl", "at [250, 250, 500, 1000] in"),
        ("qwen2_vl", "at <|box_start|>(250,250),(500,999)<|box_end|> in"),
        ("qwen3_5", "at [250, 250, 500, 1000] in"),
        ("internvl", "at <box>[[250, 250, 500, 1000]]</box> in"),
        ("florence2", "What does the region <loc_250><loc_250><loc_500><loc_999> describe?"),
        ("gemma3", "at [25, 25, 50, 100] in"),
    ],
)
def test_a_box_is_written_as_its_family_writes_one(saved, family, expected):
    prompter = Prompter(saved(family), LENGTH, "text")
    inputs = prompter.inputs([Image.new("RGB", (100, 60))], [(0.25, 0.25, 0.5, 1.0)])
    assert expected in prompter.processor.decode(inputs["input_ids"][0])


@every_family
def test_the_estimate_counts_the_weights_that_are_then_loaded(saved, family):
    config = config_of(saved(family), frozen_precision="bfloat16")
    needs = estimate(config, referents=2, sequences=3, photo_size=(64, 48))
    weights = list(tuned(saved(family), frozen_precision="bfloat16").parameters())
    assert needs.frozen == sum(weight.nbytes for weight in weights if not weight.requires_grad)
    assert needs.adapter == 4 * sum(weight.nbytes for weight in weights if weight.requires_grad)


def test_an_adapter_with_whole_layers_runs_in_bfloat16_and_is_written_as_it_was_read(saved, features, tmp_path):
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["multi_modal_projector"], "init_lora_weights": False}
    base = hf.AutoModelForImageTextToText.from_pretrained(saved("llava"))
    import_peft().get_peft_model(base, import_peft().LoraConfig(**settings)).save_pretrained(tmp_path / "theirs")
    speaker = tuned(str(tmp_path / "theirs"), frozen_precision="bfloat16")
    assert {weight.dtype for name, weight in speaker.named_parameters() if "lora_" in name} == {torch.float32}

    save_adapter(speaker.model, tmp_path / "ours", saved("llava"), None)
    again = GeneralSpeaker(replace(speaker.config, model=str(tmp_path / "ours")), speaker.vocabulary_size, {})
    ours, theirs = (one.unroll(features).score(answers_of(speaker))[0].chosen() for one in (speaker, again))
    assert ours.equal(theirs)


def save_their_adapter(folder, model, **settings):
    base = hf.AutoModelForImageTextToText.from_pretrained(model)
    config = import_peft().LoraConfig(r=2, target_modules=["q_proj"], **settings)
    import_peft().get_peft_model(base, config).save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


@pytest.mark.parametrize("settings", [{"init_lora_weights": "olora"}, {"bias": "lora_only"}])
def test_an_adapter_that_changes_its_base_leaves_the_seed_model_alone(saved, features, tmp_path, settings):
    adapter = save_their_adapter(tmp_path, saved("qwen2_5_vl"), **settings)
    alone = tuned(adapter)
    with sharing_frozen_weights():
        seed_model, speaker = (Speaker.create(alone.config, Vocabulary(()), {}) for _ in range(2))
        seed_model.load_state_dict(alone.state_dict())
        Speaker.create(alone.config, Vocabulary(()), {})
    ours, expected = (one.unroll(features).score(answers_of(alone))[0].chosen() for one in (seed_model, alone))
    torch.testing.assert_close(ours, expected)
    for one, other in zip(seed_model.parameters(), speaker.parameters(), strict=True):
        assert (one.data_ptr() == other.data_ptr()) != one.requires_grad


def test_an_adapter_that_would_have_no_effect_is_refused(saved, tmp_path):
    adapter = save_their_adapter(tmp_path, saved("llava"))
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"alora_invocation_tokens": [5]}))
    with pytest.raises(RefgenError, match="activated LoRA"):
        tuned(adapter)


def test_florences_words_end_where_it_repeats_the_box(saved):
    prompter = Prompter(saved("florence2"), LENGTH, "text")
    assert prompter.processor.decode(prompter.ends) == "</s><loc_250><loc_500><loc_999>"


def test_a_photo_that_the_processor_refuses_is_explained(saved):
    with pytest.raises(RefgenError, match=r"processor refuses a photo \(absolute aspect ratio"):
        Prompter(saved("qwen3_vl"), LENGTH, "box").inputs([Image.new("RGB", (900, 2))], [(0, 0, 0.5, 1)])


def test_a_target_at_the_edge_survives_a_processor_that_crops_the_centre(saved):
    inputs = Prompter(saved("llava"), LENGTH, "box").inputs([Image.new("RGB", (300, 60))], [(0, 0, 0.1, 1)])
    assert inputs["pixel_values"][0, 0].std() > 0


def test_a_crop_keeps_the_targets_shape_and_pixels():
    photo = Image.new("RGB", (200, 100), "blue")
    photo.paste("lime", (20, 10, 60, 30))
    _, crop = showing.pictures(photo, (0.1, 0.1, 0.3, 0.3), "crop", 40)
    assert sorted(crop.getcolors()) == [(800, (0, 255, 0)), (800, (128, 128, 128))]


def test_what_cannot_be_run_is_refused_by_name(saved, tmp_path, monkeypatch):
    with pytest.raises(RefgenError, match="florence2 model, which sees one picture"):
        config_of(saved("florence2"), "+crop")
    with pytest.raises(RefgenError, match=r"the prompt has no \{box\}"):
        check_model(saved("qwen3_vl"), "text", "Which one?")
    hf.GPT2Config().save_pretrained(tmp_path / "text")
    with pytest.raises(RefgenError, match="gpt2 model, which does not answer about photos"):
        check_model(str(tmp_path / "text"), "box")

    model = shutil.copytree(saved("qwen2_vl"), tmp_path / "thinking")
    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("assistant:{% endif", "assistant:<think>{% endif"))
    with pytest.raises(RefgenError, match="begins each answer with its reasoning"):
        check_model(str(model), "box")

    forward = hf.Qwen2VLForConditionalGeneration.forward.__get__

    def unlike_generate(self, **inputs):  # It stands for a family that treats a batch differently.
        if len(inputs["input_ids"]) > 1:
            inputs["attention_mask"] = inputs["attention_mask"].flip(1).cumsum(1).flip(1).le(9).long()
        return forward(self)(**inputs)

    monkeypatch.setattr(hf.Qwen2VLForConditionalGeneration, "__call__", unlike_generate)
    with pytest.raises(RefgenError, match=r"a qwen2_vl model \(in a batch, its log-probabilities differ"):
        tuned(saved("qwen2_vl"))


@pytest.mark.parametrize("change", [{"image_mean": [0.1, 0.1, 0.1]}, {"do_normalize": False}])
def test_other_picture_settings_are_refused(saved, features, tmp_path, change):
    model = shutil.copytree(saved("gemma3"), tmp_path / "model")
    state = tuned(str(model)).state_dict()
    processor = hf.AutoProcessor.from_pretrained(model)
    vars(processor.image_processor).update(change)
    processor.save_pretrained(model)
    with pytest.raises(RefgenError, match="picture settings"):
        tuned(str(model)).load_state_dict(state)


def test_another_configuration_is_refused_and_another_layout_of_its_file_is_not(saved, features, tmp_path):
    model = shutil.copytree(saved("gemma3"), tmp_path / "model")
    state = tuned(str(model)).state_dict()
    settings = json.loads((model / "config.json").read_text())
    settings["text_config"]["_name_or_path"] = "where/it/was"  # An export leaves this out.
    (model / "config.json").write_text(json.dumps(settings | {"transformers_version": "5.0.0"}))
    tuned(str(model)).load_state_dict(state)
    settings["text_config"]["rms_norm_eps"] = 0.1
    (model / "config.json").write_text(json.dumps(settings))
    with pytest.raises(RefgenError, match="other weights, configuration"):
        tuned(str(model)).load_state_dict(state)


def test_weights_load_under_another_way_of_showing(saved):
    first, second = (tuned(saved("gemma3"), suffix) for suffix in ("+box", "+crop"))
    assert first.frozen_digest.equal(second.frozen_digest)


def test_a_model_in_shards_has_the_digest_of_its_files(saved, features, tmp_path):
    model = shutil.copytree(saved("gemma3"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    hf.AutoModelForImageTextToText.from_pretrained(saved("gemma3")).save_pretrained(model, max_shard_size="50KB")
    state = tuned(str(model)).state_dict()
    tuned(str(model)).load_state_dict(state)
    last_shard = model / max(json.loads((model / "model.safetensors.index.json").read_text())["weight_map"].values())
    last_shard.write_bytes(last_shard.read_bytes()[:-4] + bytes(4))
    with pytest.raises(RefgenError, match="holds other weights"):
        tuned(str(model)).load_state_dict(state)
