import torch
from sglang.srt.platforms import cpu, device_mixin, interface


class StandInForGpu(cpu.CpuSRTPlatform):
    # SGLang looks for no kernels on a platform that is not one of its own.
    _enum, capabilities = device_mixin.PlatformEnum.OOT, interface.PlatformCapabilities()

    def get_default_attention_backend(self):
        return "torch_native"

    def supports_speculative_algorithm(self, algorithm):
        return True

    def init_backend(self):
        """Fills the gaps that SGLang's plain torch code has with several ranks, an adapter or a draft."""
        from sglang.kernels.ops.speculative import spec_tree
        from sglang.srt.distributed import parallel_state
        from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
        from sglang.srt.layers.moe import fused_moe_native

        fused_moe_native.moe_forward_native = _with_remote_experts(fused_moe_native.moe_forward_native)
        TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda _: 1
        parallel_state._is_cpu = True
        torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
        torch.Tensor.pin_memory = lambda tensor: tensor
        spec_tree._is_xpu = True  # Its kernels are Triton's, so a CPU can interpret them.


def _with_remote_experts(all_local):
    """Another rank's expert has the number -1. It becomes expert 0 with no weight, which may repeat."""

    def forward(layer, tokens, chosen, config):
        return sum(
            all_local(layer, tokens, (weights * (experts >= 0), experts.clamp(min=0), None), config)
            for weights, experts in zip(chosen[0].split(1, 1), chosen[1].split(1, 1), strict=True)
        )

    return forward


def _unpinned(make):
    return lambda *given, pin_memory=False, **named: make(*given, **named)
