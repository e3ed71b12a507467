"""Tiny models of each architecture, with weights large enough for attention to matter."""

from functools import cache

import pytest
import torch

transformers = pytest.importorskip("transformers")

import tosaic.transformers  # noqa: E402

VOCABULARY, CONTEXT, DEPTH = 96, 16, 64
_SIZES = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
_DECODER = _SIZES | {
    "hidden_size": DEPTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
}
_WHISPER = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
CONFIGS = {
    "llama": transformers.LlamaConfig(tie_word_embeddings=True, **_DECODER),
    "qwen2": transformers.Qwen2Config(**_DECODER),
    "qwen3": transformers.Qwen3Config(**_DECODER),
    "gpt2": transformers.GPT2Config(
        n_embd=DEPTH, n_layer=2, n_head=4, initializer_range=0.1, **_SIZES
    ),
    "whisper": transformers.WhisperConfig(
        d_model=DEPTH,
        num_mel_bins=8,
        max_source_positions=32,
        decoder_start_token_id=1,
        begin_suppress_tokens=[2, 5],
        init_std=0.1,
        **_WHISPER,
        **_SIZES,
    ),
}


@cache
def stock(name):
    speech = name == "whisper"
    kind = transformers.AutoModelForSpeechSeq2Seq if speech else transformers.AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind.from_config(CONFIGS[name]).eval().requires_grad_(False)
        for key, weight in model.named_parameters():
            weight += 0.2 * torch.randn_like(weight) * (weight.dim() == 1 and "bias" not in key)
            weight += 0.05 * torch.randn_like(weight) * ("bias" in key)
    return model


def texts(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (count, CONTEXT), generator=generator)


def clips(count, seed, frames=64):
    return torch.randn(count, 8, frames, generator=torch.Generator().manual_seed(seed))


@cache
def compiled(name, weight_bits=8, **more):
    data = clips(6, 0) if name == "whisper" else texts(24, 0)
    options = {"context": CONTEXT, "prefill": 4, "weight_bits": weight_bits}
    return tosaic.transformers.compile(stock(name), calibration=data.split(1), **options, **more)
