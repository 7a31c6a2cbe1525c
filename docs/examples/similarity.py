"""Two functions that serve as rewards or as scores. They download their models."""

from functools import cache

import torch
from torch.nn.functional import cosine_similarity, normalize
from transformers import AutoModel, AutoProcessor, AutoTokenizer

SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_TEXT_MODEL = "google/siglip-base-patch16-224"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CROPS_AT_ONCE = 32


@cache
def load(name, preprocessor):
    return AutoModel.from_pretrained(name).to(DEVICE).eval(), preprocessor.from_pretrained(name)


@torch.no_grad()
def meaning(texts, examples):
    """The mean cosine of a text with its references, by a sentence encoder."""
    model, tokenizer = load(SENTENCE_ENCODER, AutoTokenizer)
    sentences = sorted({*texts, *(reference for example in examples for reference in example.references)})
    inputs = tokenizer(sentences, padding=True, truncation=True, return_tensors="pt").to(DEVICE)
    states = model(**inputs).last_hidden_state * inputs.attention_mask[..., None]
    vector_of = dict(zip(sentences, normalize(states.sum(1)), strict=True))
    scores = []
    for text, example in zip(texts, examples, strict=True):
        references = torch.stack([vector_of[reference] for reference in example.references])
        scores.append((references @ vector_of[text]).mean())
    return scores


@torch.no_grad()
def looks(texts, examples):
    """The cosine of a text with the target's crop, by SigLIP."""
    model, processor = load(IMAGE_TEXT_MODEL, AutoProcessor)
    distinct = list(dict.fromkeys(examples))  # A referent's texts share one example, so its crop is encoded once.
    vector_of = {}
    for start in range(0, len(distinct), CROPS_AT_ONCE):
        chunk = distinct[start : start + CROPS_AT_ONCE]
        pixels = processor(images=[crop(example) for example in chunk], return_tensors="pt").to(DEVICE)
        vector_of.update(zip(chunk, model.vision_model(**pixels).pooler_output, strict=True))
    # SigLIP was trained on texts that are padded to 64 tokens.
    tokens = processor(text=texts, padding="max_length", max_length=64, truncation=True, return_tensors="pt")
    text_vectors = model.text_model(tokens.input_ids.to(DEVICE)).pooler_output
    return cosine_similarity(text_vectors, torch.stack([vector_of[example] for example in examples]))


def crop(example):
    x, y, width, height = example.box
    return example.image.crop((x, y, x + max(width, 1), y + max(height, 1)))
