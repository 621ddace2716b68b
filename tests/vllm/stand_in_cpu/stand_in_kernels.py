"""Slow stand-ins for the kernels of vLLM's CPU build. They know no draft tokens."""

from itertools import pairwise

import torch
from torch.nn import functional


def install():
    from vllm import _cpu_ops, _custom_ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.gelu_quick = lambda out, x: out.copy_(x * torch.sigmoid(1.702 * x))
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    for name, kernel in globals().items():
        if name.startswith("cpu_") or name.endswith("_cpu"):
            setattr(_cpu_ops, name, kernel)
    _custom_ops.rotary_embedding = _rotate
    CPUUnquantizedExperts.process_weights_after_loading = _transpose_experts
    CPUUnquantizedExperts.apply = _run_experts
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _gather, _sum_and_split


def _requests(indexes, starts):
    """Each request's place in the batch, its row in the runner's tables, and its tokens' range."""
    for place, (row, (start, end)) in enumerate(zip(indexes.tolist(), pairwise(starts.tolist()))):  # noqa: B905
        yield place, row, start, end


def gather_block_table_cpu(table, out, indexes, counts, _rows):
    for place, row in enumerate(indexes.tolist()):
        out[place, : counts[row]] = table[row, : counts[row]]


def compute_slot_mapping_cpu(table, out, indexes, starts, positions, block_size, is_enabled, padding):
    out.fill_(padding)
    for _, row, start, end in _requests(indexes, starts) if is_enabled else ():
        at = positions[start:end]
        out[start:end] = table[row, at // block_size].long() * block_size + at % block_size


def prepare_prefill_inputs_cpu(inputs, following, indexes, starts, tokens, prompt_lengths, computed):
    for _, row, start, end in _requests(indexes, starts):
        if (done := int(computed[row])) < prompt_lengths[row]:
            inputs[start:end] = tokens[row, done : done + end - start]


def get_prompt_logprobs_token_ids_cpu(count, starts, indexes, computed, tokens):
    found = torch.zeros(count, dtype=torch.int64)
    for _, row, start, end in _requests(indexes, starts):
        found[start:end] = tokens[row, computed[row] + 1 : computed[row] + 1 + end - start]
    return found


def prepare_pos_seq_lens_cpu(indexes, starts, computed, positions, lengths):
    lengths.zero_()
    for place, row, start, end in _requests(indexes, starts):
        lengths[place] = computed[row] + end - start
        positions[start:end] = computed[row] + torch.arange(end - start)


def combine_sampled_and_draft_tokens_cpu(inputs, indexes, sampled, starts, lengths, prompt_lengths, *_):
    for place, row, _, end in _requests(indexes, starts):
        if lengths[place] > prompt_lengths[row]:
            inputs[end - 1] = sampled[row]
    return starts[1 : len(indexes) + 1].long() - 1


def post_update_cpu(indexes, computed, last, _counts, sampled, taken, _rejected, starts, tokens, totals):
    for place, row in enumerate(indexes.tolist()):
        if row >= 0 and taken[place]:
            last[row] = tokens[row, totals[row]] = sampled[place, 0]
            totals[row] += 1
        if row >= 0 and starts is not None:
            computed[row] += starts[place + 1] - starts[place]


def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, *_):
    """As on a GPU, the noise follows from the request's seed and the token's position."""
    chosen = logits.argmax(-1)
    for place in temperatures[rows.long()].nonzero()[:, 0].tolist():
        chance = torch.Generator().manual_seed(hash((int(seeds[rows[place]]), int(positions[place]))))
        noise = torch.empty(logits.shape[1]).exponential_(generator=chance).log()
        chosen[place] = (logits[place] - noise).argmax()
    return chosen


def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_, **__):
    used = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[used] // keys.shape[2], slots[used] % keys.shape[2]
    keys[blocks, :, offsets], values[blocks, :, offsets] = key[used], value[used]


def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, **rest):
    for place, _, start, end in _requests(torch.arange(len(seq_lens)), query_start_loc):
        length = int(seq_lens[place])
        blocks = rest["block_table"][place, : -(-length // key_cache.shape[2])]
        keys, values = (
            each[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for each in (key_cache, value_cache)
        )
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        attended = functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1).float(), keys, values, mask, scale=rest["scale"], enable_gqa=True
        )
        output[start:end] = attended.transpose(0, 1)


def _rotate(positions, query, key, head_size, table, _is_neox):
    cos, sin = table[positions.flatten()].unsqueeze(1).chunk(2, -1)
    for heads in (each.view(len(cos), -1, head_size) for each in (query, key)):
        first, second = heads.chunk(2, -1)
        heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def _transpose_experts(_, layer):
    """In place of a repacking, so that an engine which skipped it would give other tokens."""
    for weight in (layer.w13_weight, layer.w2_weight):
        weight.data = weight.data.transpose(1, 2).reshape(weight.shape)


def _run_experts(_, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **__):
    local = topk_ids if expert_map is None else expert_map[topk_ids]
    output.zero_()
    for expert, (first, second) in enumerate(zip(w1, w2, strict=True)):
        gate, up = (hidden_states @ first.view(first.shape[::-1])).chunk(2, -1)
        share = (topk_weights * (local == expert)).sum(-1, keepdim=True)
        output += (functional.silu(gate) * up) @ second.view(second.shape[::-1]) * share


def _of_all_ranks(communicator, value):
    values = [None] * communicator.world_size
    torch.distributed.all_gather_object(values, value, communicator.cpu_group)
    return values


def _gather(communicator, tensors, dim, _sizes):
    return [torch.cat(parts, dim) for parts in zip(*_of_all_ranks(communicator, tensors), strict=True)]


def _sum_and_split(communicator, tensor, dim, sizes):
    return sum(_of_all_ranks(communicator, tensor)).split(sizes, dim)[communicator.rank_in_group]
