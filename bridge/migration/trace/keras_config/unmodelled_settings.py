"""The settings, arguments and weights of a layer that its program did not take into account.

A configuration is computed exactly or not at all. So all that a file says of a layer must have been read while its
program was made, or be listed here as having no effect.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from bridge.migration.trace.keras_config.layer_call import LayerCall
from bridge.migration.trace.operations import Value

_OF_TRAINING = (
    "trainable dropout recurrent_dropout dropout_W dropout_U seed momentum renorm_clipping renorm_momentum "
    "synchronized virtual_batch_size adjustment unit_forget_bias init"
)
_IMPLIED_BY_WEIGHTS = (
    "units filters kernel_size groups depth_multiplier use_bias bias center scale input_dim output_dim shared_axes "
    "num_heads key_dim value_dim output_shape bias_axes nb_filter nb_row nb_col filter_length kernel_dim1 kernel_dim2 "
    "kernel_dim3"
)
_OF_BOOKKEEPING = (
    "name dtype batch_input_shape batch_shape input_shape input_dtype input_length query_shape key_shape value_shape "
    "module function_type output_shape_type output_mask_type dot_axes cache_enabled layer backward_layer cell cells"
)
# These choose a kernel, or matter only under a mask or in a second call.
_OF_IMPLEMENTATION = (
    "unroll implementation consume_less use_cudnn flash_attention fused sparse stateful zero_output_for_mask "
    "robust_masking softmax_robust_masking"
)
# The reader of configurations gives each of these under today's name too.
_OF_KERAS_1 = (
    "border_mode subsample subsample_length atrous_rate inner_activation pool_length stride length dim_ordering"
)
_WITHOUT_EFFECT = frozenset(
    " ".join([_OF_TRAINING, _IMPLIED_BY_WEIGHTS, _OF_BOOKKEEPING, _OF_IMPLEMENTATION, _OF_KERAS_1]).split()
)
_ENDINGS_WITHOUT_EFFECT = ("initializer", "regularizer", "constraint", "_init")
_WITHOUT_EFFECT_WHEN_OFF = {"mask_zero", "renorm", "lora_rank", "lora_alpha", "num_constants", "arguments"}
_VARIABLES_WITHOUT_EFFECT = {"count", "seed_generator_state"}


def of_call(call: LayerCall, operands: Collection[Value]) -> Iterator[str]:
    """A few words on each. `operands` are the values that the layer's program takes or returns."""
    yield from call.doubts
    for config in call.config.walk():
        for name, value in config.options.items():
            if name not in call.options_read and _has_effect(name, value):
                yield f"its setting {name} is not modelled"
    yield from of_keywords({name: call.keywords[name] for name in call.keywords if name not in call.keywords_read})
    if any(array.value not in operands for array in call.inputs):
        yield "one of its inputs is not modelled"
    for entry in call.entries:
        is_weight = entry.role is None and entry.trail[-1] not in _VARIABLES_WITHOUT_EFFECT
        if is_weight and "float" in entry.source.dtype and entry.key not in call.x.sketch.program.weights:
            yield f"its weight {entry.trail[-1]} is not modelled"


def of_keywords(keywords: dict[str, object]) -> Iterator[str]:
    """For arguments that nothing has read."""
    for name, value in keywords.items():
        if name != "name" and value is not None and value is not False:
            yield f"its argument {name} is not modelled"


def _has_effect(name: str, value: object) -> bool:
    if value is None or name in _WITHOUT_EFFECT or name.endswith(_ENDINGS_WITHOUT_EFFECT):
        return False
    return bool(value) or name not in _WITHOUT_EFFECT_WHEN_OFF
