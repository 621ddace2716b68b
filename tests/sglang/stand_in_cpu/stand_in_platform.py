from sglang.srt.platforms import cpu, device_mixin, interface


class StandInForGpu(cpu.CpuSRTPlatform):
    # SGLang looks for no kernels on a platform that is not one of its own.
    _enum, capabilities = device_mixin.PlatformEnum.OOT, interface.PlatformCapabilities()

    def get_default_attention_backend(self):
        return "torch_native"
