def map_to_hybrid_bucket_uncapped(count):
    return 1 << (count - 1).bit_length()
