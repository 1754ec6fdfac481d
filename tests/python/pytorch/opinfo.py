"""Runs PyTorch's OpInfo samples of scaled_dot_product_attention with the switch on.

Results and gradients are compared with PyTorch's own in float64. This is a program of its own,
since importing PyTorch's tests changes its settings.
"""

import argparse
import random

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing._internal.common_methods_invocations import op_db

import attnc.torch
from support import error

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def samples():
    (info,) = (each for each in op_db if each.name == "nn.functional.scaled_dot_product_attention")
    assert info.supported_dtypes("cpu") == set(TOLERANCES)
    for dtype in TOLERANCES:
        for sample in info.sample_inputs("cpu", dtype, requires_grad=True):
            yield from (sample, sample.noncontiguous())


def weights(q, k, seed, **options):
    """The result for values that are the identity."""
    torch.manual_seed(seed)
    identity = torch.eye(k.shape[-2], dtype=k.dtype).expand(*k.shape[:-1], -1)
    return sdpa(q, k, identity, **options)


def check(sample, seed):
    # The samples are from -9 to 9. The tolerances are for inputs of about 1.
    q, k, v = (x.detach().div_(5).requires_grad_() for x in (sample.input, *sample.args))
    options, mask = dict(sample.kwargs), sample.kwargs.get("attn_mask")
    inputs = [q, k, v] if mask is None else [q, k, v, mask]
    with attnc.torch.enable() as calls:
        # With equal scores, only dropout and causality leave a weight at 0.
        kept = weights(q * 0, k, seed, **options | {"attn_mask": None}) != 0
        torch.manual_seed(seed)
        out = sdpa(q, k, v, **options)
    is_declined = q.dtype == torch.float64
    assert (calls.taken, calls.declined) == ((0, {"float64": 2}) if is_declined else (2, {}))
    own = sdpa(q, k, v, **options)
    assert (out.dtype, out.shape, out.stride()) == (own.dtype, own.shape, own.stride())

    wide = options | {"dropout_p": 0.0, "attn_mask": None if mask is None else mask.double()}
    expected = weights(q.double(), k.double(), seed, **wide) * kept / (1 - options["dropout_p"])
    expected = expected @ v.double()
    d_out = torch.randn_like(out)
    ours = out, *torch.autograd.grad(out, inputs, d_out)
    theirs = expected, *torch.autograd.grad(expected, inputs, d_out.double())
    worst = max(map(error, ours, theirs))
    assert worst < TOLERANCES[q.dtype], f"the error is {worst:.2g} on {sample.summary()}"


def main():
    parser = argparse.ArgumentParser(prog="tools/opinfo", description=__doc__)
    parser.add_argument("--count", type=int, help="how many samples to draw; by default all")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chosen = list(samples())
    if arguments.count is not None:
        chosen = random.Random(arguments.seed).sample(chosen, min(arguments.count, len(chosen)))
    for number, sample in enumerate(chosen):
        check(sample, arguments.seed + number)
    print(f"{len(chosen)} samples agree")


if __name__ == "__main__":
    main()
