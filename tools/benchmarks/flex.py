"""FlexAttention's own functions, on attnc and on compiled PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
from attn_gym import masks as gym
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

import attnc.torch
from problems import Problem, square
from timing import OURS, Contender, Match, Matches

HEADS, TOKENS, SIDE = 4, 4096, 64

Function = Callable[..., Tensor]


def _masks() -> dict[str, Function]:
    """Those of attention-gym, less Flamingo's, on which compiled PyTorch raises an error."""
    offsets = torch.tensor([0, 700, 1000, 1900, 2100, 2500, 3300, 3600, TOKENS])
    tree = gym.build_tree_ancestor_matrix([(n - 1) // 2 for n in range(TOKENS)], "cpu")
    video = {"prompt_length": 96, "num_frames": 10, "token_per_frame": 400}
    return {
        "Causal": gym.causal_mask,
        "Window of 512": gym.generate_sliding_window(512),
        "Dilated window": gym.generate_dilated_sliding_window(512, 2),
        "Window and global tokens": gym.generate_global_sliding_window(
            256, torch.arange(TOKENS) % 1000 == 0
        ),
        "Prefix LM": gym.generate_prefix_lm_mask(1024),
        "Documents": gym.generate_doc_mask_mod(gym.causal_mask, offsets),
        "Packed documents": gym.generate_packed_causal_doc_mask_mod(offsets),
        "Shared prefix": gym.generate_shared_prefix_mask_mod(
            offsets, torch.tensor([0, 0, 0, 3, 3, 5, 5, 5])
        ),
        "Batches": gym.batchify_mask_mod(gym.causal_mask, 500),
        "Block diffusion": gym.generate_block_diffusion_mask(TOKENS // 2, 32),
        "Tree of drafts": gym.generate_jetspec_tree_causal_mask_mod(1024, tree),
        "Blocks of drafts": gym.generate_jetspec_training_mask_mod(1024, 16),
        "Neighbourhood": gym.generate_natten(SIDE, SIDE, 13, 13),
        "Tiled neighbourhood": gym.generate_tiled_natten(SIDE, SIDE, 13, 13, 8, 8),
        "Morton neighbourhood": gym.generate_morton_natten(SIDE, SIDE, 13, 13),
        "Sliding tiles, 2-D": gym.generate_sta_mask_mod_2d((SIDE, SIDE), (24, 24), (8, 8)),
        "Sliding tiles, 3-D": gym.generate_sta_mask_mod_3d((16,) * 3, (12,) * 3, (4,) * 3),
        "Video, in space": gym.generate_spatial_head_mask_mod(**video),
        "Video, in time": gym.generate_temporal_head_mask_mod(**video),
    }


def _variants() -> dict[str, tuple[Function | None, Function | None]]:
    slopes = 2.0 ** -(2.0 * torch.arange(1, HEADS + 1))
    bias = torch.randn(HEADS, 2 * TOKENS - 1)
    return {
        **{name: (None, mask) for name, mask in _masks().items()},
        "ALiBi, causal": (lambda s, _b, h, q, k: s + slopes[h] * (k - q), gym.causal_mask),
        "Softcap": (lambda s, _b, _h, _q, _k: 30 * torch.tanh(s / 30), None),
        "Relative bias": (lambda s, _b, h, q, k: s + bias[h, q - k + TOKENS - 1], None),
    }


def flex() -> Matches:
    problem = Problem.of(square(1, HEADS, TOKENS, 64))
    tensors = problem.q, *problem.caches[0]
    pairs = (
        0,
        torch.arange(HEADS)[:, None, None],
        torch.arange(TOKENS)[:, None],
        torch.arange(TOKENS),
    )
    for name, (score_mod, mask_mod) in _variants().items():
        torch.compiler.reset()  # After eight variants, Dynamo would stop compiling.
        blocks = mask_mod and create_block_mask(mask_mod, None, None, TOKENS, TOKENS, device="cpu")
        theirs = torch.compile(flex_attention, dynamic=False)
        contenders = {
            OURS: Contender(partial(attnc.torch.flex_attention, *tensors, score_mod, blocks)),
            "FlexAttention": Contender(partial(theirs, *tensors, score_mod, blocks)),
        }
        visible = torch.tensor(True)
        if mask_mod:
            visible = create_mask(mask_mod, None, None, TOKENS, TOKENS, device="cpu")
        scores = tensors[0].double() @ tensors[1].double().mT / 8
        scores = scores if score_mod is None else score_mod(scores, *pairs)
        expected = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ tensors[2].double()
        del scores
        flop = problem.shape.flop * visible.double().mean().item()
        yield Match(name, contenders, expected, flop=flop)
