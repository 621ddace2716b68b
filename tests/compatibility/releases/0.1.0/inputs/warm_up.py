"""A user's warm-up function. A digest of this file is part of its table's name."""


def warm(request):
    import flashinfer

    weight = request.cache.tensors["0.weight"]
    flashinfer.mm_bf16(weight.new_ones(1, 24), weight.new_ones(40, 24).t(), backend="cublaslt")
