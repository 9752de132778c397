"""What `nn.TransformerEncoder` does with padded tokens at inference, in ops that a trace can follow.

If all padding is at the end, torch packs the rest into a nested tensor, so that padded tokens come out as
zeros. In training, and under any tracer, they come out as other tokens do.
"""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import has_torch_function

from rebuild.tracing import threads


def as_at_inference() -> contextlib.AbstractContextManager[Any]:
    # Under a mode of the user's own, such as a default device, torch packs nothing.
    packs = torch.backends.mha.get_fastpath_enabled() and not has_torch_function((torch.empty(0),))

    def forward(
        run: Callable[..., Any],
        encoder: Any,
        src: Any,
        mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool | None = None,
    ) -> Any:
        padding = src_key_padding_mask
        if padding is None or not getattr(encoder, "use_nested_tensor", False):
            return run(encoder, src, mask, padding, is_causal)
        # Outside a trace, torch's own code runs. That fails on a batch of nothing but padding.
        if not has_torch_function((src,)) and not padding.all():
            return run(encoder, src, mask, padding, is_causal)
        unpacked = copy.copy(encoder)
        vars(unpacked).update(use_nested_tensor=False, norm=None)
        is_inference = not (
            torch.is_grad_enabled() or torch.is_autocast_enabled() or encoder.layers[0].training
        )
        if not (packs and is_inference and mask is None and src.dim() == 3):
            tokens = run(unpacked, src, mask, padding, is_causal)
        else:
            absent = padding != 0
            at_end = torch.arange(src.shape[1], device=src.device) >= (~absent).sum(1, keepdim=True)
            if not getattr(encoder, "mask_check", True):
                padding = absent = at_end
            dropped = absent & (absent == at_end).all()
            tokens = run(unpacked, src, None, padding, is_causal).masked_fill(dropped[..., None], 0.0)
        return tokens if encoder.norm is None else encoder.norm(tokens)

    return threads.wrapping(torch.nn.TransformerEncoder, "forward", forward)
