"""Models whose loading does more than fill tensors. Each scales its logits by a number from its weights."""

from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

_scale = 1.0


class _Awkward(Qwen3ForCausalLM):
    def load_weights(self, weights):
        loaded = super().load_weights(weights)
        self.keep(2 + float(self.lm_head.weight.float().std()))
        return loaded

    def compute_logits(self, *arguments, **options):
        return super().compute_logits(*arguments, **options) * self.kept()


class InAnAttribute(_Awkward):
    """Its post-processing derives more from the weights, which a replay has only as scratch."""

    scale = shift = 1.0

    def keep(self, scale):
        self.scale = scale

    def process_weights_after_loading(self):
        self.shift = float(self.lm_head.weight.float().abs().max())

    def kept(self):
        return self.scale + self.shift


class InAClosure(_Awkward):
    def keep(self, scale):
        self.kept = lambda: scale

    def kept(self):
        return 1.0


class InAGlobal(_Awkward):
    def keep(self, scale):
        global _scale
        _scale = scale

    def kept(self):
        return _scale
