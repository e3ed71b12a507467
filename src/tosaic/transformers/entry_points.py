"""Entry points for a stock model of transformers, around a key-value cache of fixed size."""

import copy
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from tosaic.errors import InvalidInput

SCORE = "score"
_AGREEMENT = 1e-3
"""Of the logits' norm. Another order of the same sums moves them by about 1e-6."""
_BY_HAND = "write its entry points, and use tosaic.compile(methods=)"


class CachedLayer(nn.Module):
    """Values are kept transposed, which is how their product with the attention reads them."""

    keys: Tensor
    values: Tensor

    def __init__(self, like: Any, rows: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(*like.keys.shape[:2], rows, like.keys.shape[3]))
        self.register_buffer(
            "values", torch.zeros(*like.values.shape[:2], like.values.shape[3], rows)
        )


class _InPlace(DynamicCache):
    """Writes each layer's new rows into its buffers, and shows the model all of those."""

    def __init__(self, stored: Iterable[CachedLayer], rows: Tensor) -> None:
        super().__init__()
        self._stored, self._rows = list(stored), rows

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        layer = self._stored[layer_idx]
        keys = layer.keys.index_copy_(2, self._rows, key_states)
        return keys, layer.values.index_copy_(3, self._rows, value_states.mT).mT


@torch.no_grad()
def with_entry_points(stock: Any, context: int, features: Tensor | None) -> Any:
    """A copy that shares the model's weights. `features` is an example for an encoder."""
    weights = {id(x): x for x in stock.parameters() if x.dtype is torch.float32}
    model = copy.deepcopy(stock, weights).float().eval()
    token = torch.zeros(1, 1, dtype=torch.long)
    methods: list[Callable[..., Tensor | None]]
    if features is None:
        own, methods = model(token, use_cache=True).cache, [prefill, decode, score]
    else:
        _fit_audio_window(model.get_encoder(), features.shape[-1])
        both = model(features, decoder_input_ids=token, use_cache=True).cache
        own, methods = both.self_attention_cache, [encode, decode, score]
        cross = both.cross_attention_cache.layers
        model.encoder_cache = nn.ModuleList(CachedLayer(x, x.keys.shape[2]) for x in cross)
    model.kv_cache = nn.ModuleList(CachedLayer(x, context) for x in _full_layers(own, context))
    for method in methods:
        setattr(model, method.__name__, MethodType(method, model))
    _check(model, context, features)
    return model


def _check(model: Any, context: int, features: Tensor | None) -> None:
    """Some models count positions by the cache's length, or build a mask of their own."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, context), generator=generator)
    try:
        if features is None:
            expected = model(tokens).logits
        else:
            expected = model(features, decoder_input_ids=tokens).logits
            encode(model, features)
        prefill(model, tokens, torch.tensor([0]))
        for i in (1, context // 2, context - 1):
            error = decode(model, tokens[:, [i]], torch.tensor([i])) - expected[:, [i]]
            if error.norm() > _AGREEMENT * expected[:, i].norm():
                raise ValueError(f"its logits at position {i} change")
    except (ValueError, TypeError, RuntimeError, IndexError) as failure:
        cause = f"{type(model).__name__} does not work with a cache of fixed size: {failure}"
        raise InvalidInput(cause, _BY_HAND) from failure
    for layer in model.modules():
        if isinstance(layer, CachedLayer):
            layer.keys.zero_()
            layer.values.zero_()


def prefill(model: Any, tokens: Tensor, position: Tensor) -> None:
    """Only fills the cache. A prompt's last token goes through `decode`, for its logits."""
    decode(model, tokens, position)


def decode(model: Any, tokens: Tensor, position: Tensor) -> Tensor:
    rows, context = position + torch.arange(tokens.shape[1]), model.kv_cache[0].keys.shape[2]
    return _forward(model, tokens, rows, _InPlace(model.kv_cache, rows), context)


def score(model: Any, tokens: Tensor) -> Tensor:
    """A whole sequence in one call, which calibrates the decoder far faster than its steps."""
    count = tokens.shape[1]
    return _forward(model, tokens, torch.arange(count), DynamicCache(), count)


def encode(model: Any, input_features: Tensor) -> None:
    """The decoder runs only for its projections of the encoder's result."""
    cache: Any = EncoderDecoderCache(DynamicCache(), DynamicCache())
    token = torch.zeros(1, 1, dtype=torch.long)
    model(input_features, decoder_input_ids=token, cache=cache, use_cache=True)
    for stored, layer in zip(model.encoder_cache, cache.cross_attention_cache.layers, strict=True):
        stored.keys.copy_(layer.keys)
        stored.values.copy_(layer.values.mT)


def _forward(model: Any, tokens: Tensor, rows: Tensor, cache: Any, keys: int) -> Tensor:
    visible = torch.arange(keys) <= rows[:, None]
    mask = torch.where(visible, 0.0, torch.finfo().min)[None, None]
    given = {"input_ids": tokens, "attention_mask": mask, "position_ids": rows[None]}
    if hasattr(model, "encoder_cache"):
        cache = EncoderDecoderCache(cache, _filled(model.encoder_cache))
        unread = torch.zeros(1, 1, model.config.hidden_size)
        given = {f"decoder_{name}": x for name, x in given.items()}
        logits: Tensor = model(**given, encoder_outputs=(unread,), cache=cache).logits
    else:
        logits = model(**given, cache=cache, use_cache=True).logits
    return logits


def _filled(layers: Iterable[CachedLayer]) -> Any:
    cache = DynamicCache()
    for index, layer in enumerate(layers):
        cache.update(layer.keys, layer.values.mT, index)
    return cache


def _full_layers(cache: Any, context: int) -> Iterator[Any]:
    """Each layer must keep the keys and values of all of the context, and nothing else."""
    for index, layer in enumerate(getattr(cache, "layers", [None])):
        if getattr(layer, "keys", None) is None:
            cause = f"layer {index} of the model keeps something other than keys and values"
            raise InvalidInput(cause, _BY_HAND)
        if (window := getattr(layer, "sliding_window", context)) < context:
            cause = f"layer {index} of the model attends to a sliding window of {window} tokens"
            raise InvalidInput(cause, f"use context={window} or less")
        yield layer


def _fit_audio_window(encoder: Any, frames: int) -> None:
    """Whisper's encoder insists on 30 seconds. Shorter features take its first positions."""
    if not hasattr(encoder.config, "max_source_positions"):
        cause = f"{type(encoder).__name__} is not an encoder of audio features"
        raise InvalidInput(cause, "give a causal language model, or Whisper")
    most, stride = encoder.config.max_source_positions, encoder.conv2.stride[0]
    if frames % stride or frames > most * stride:
        fix = f"give features whose length is a multiple of {stride}, up to {most * stride}"
        raise InvalidInput(f"the input features have {frames} frames", fix)
    encoder.config = copy.copy(encoder.config)
    encoder.config.max_source_positions = frames // stride
    table = encoder.embed_positions.weight[: frames // stride]
    encoder.embed_positions = nn.Embedding.from_pretrained(table)
