"""Writes tiny random models in Transformers' format, with Transformers itself."""

import json
import string

import pytest

IMAGE_SIZE = 32
FRAME_COUNT = 4
_COMMON = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
_SPECIAL_TOKENS = ["<|startoftext|>", "<|endoftext|>"]


def make_reference_model(family, **overrides):
    """Returns a Transformers model whose parameters, biases and scales included, are all random."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    configs = {
        "xclip": {
            "projection_dim": 16,
            "prompt_layers": 1,
            "text_config": {
                **_COMMON,
                "intermediate_size": 40,
                "vocab_size": len(string.ascii_lowercase) + len(_SPECIAL_TOKENS),
                "max_position_embeddings": 20,
            },
            "vision_config": {
                **_COMMON,
                "intermediate_size": 40,
                "image_size": IMAGE_SIZE,
                "patch_size": 8,
                "num_frames": FRAME_COUNT,
                "mit_hidden_size": 16,
                "mit_intermediate_size": 20,
                "mit_num_attention_heads": 4,
            },
        },
        "dinov2": {**_COMMON, "image_size": IMAGE_SIZE, "patch_size": 8},
        "vjepa2": {
            **_COMMON,
            "hidden_size": 32,  # Its heads have channels that are not rotated.
            "crop_size": IMAGE_SIZE,
            "patch_size": 8,
            "frames_per_clip": FRAME_COUNT,
            "pred_hidden_size": 12,
            "pred_num_attention_heads": 2,
            "pred_num_hidden_layers": 1,
        },
    }
    config = transformers.AutoConfig.for_model(family, **configs[family] | overrides)
    model = transformers.AutoModel.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_scale = parameter.ndim <= 1 and not name.endswith("bias")
            fan_in = parameter[0].numel() if parameter.ndim > 1 else 25
            parameter.copy_(noise * fan_in**-0.5 + is_scale)
    return model


def save_reference_model(model, directory):
    """Saves a model, with a tokenizer that has one token per letter, and returns `directory`."""
    from tokenizers import Tokenizer

    model.save_pretrained(directory)
    tokens = [*string.ascii_lowercase, *_SPECIAL_TOKENS]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    start, end = ([token, vocabulary[token]] for token in _SPECIAL_TOKENS)
    definition = {
        "normalizer": {"type": "Lowercase"},
        "post_processor": {"type": "BertProcessing", "cls": start, "sep": end},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    Tokenizer.from_str(json.dumps(definition)).save(str(directory / "tokenizer.json"))
    return directory
