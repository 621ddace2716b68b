// XXH3-128 with no seed, for inputs of over 240 bytes that start on a multiple of 16.
// The algorithm and its constants are from the xxHash specification.
// A warp shares an input. It has eight teams of four threads, and each thread two of the eight accumulators.
// Within a block the accumulators only add, so the teams sum eight blocks at once, and then chain them.

typedef unsigned char u8;
typedef unsigned long long u64;

struct alignas(16) Pair {
    u64 even, odd;
};

union Row {
    struct {
        const u8* start;
        u64 size;
    } input;
    u8 digest[16];
};

enum { STRIPE = 64, STRIPES_IN_BLOCK = 16, BLOCK = STRIPE * STRIPES_IN_BLOCK, SECRET_BYTES = 192, TEAMS = 8 };

__device__ const u8 SECRET[SECRET_BYTES + 1] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c\xde\xd4\x6d\xe9\x83\x90\x97\xdb"
    "\x72\x40\xa4\xa4\xb7\xb3\x67\x1f\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff\x72\x21"
    "\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c\x3c\x28\x52\xbb\x91\xc3\x00\xcb"
    "\x88\xd0\x65\x8b\x1b\x53\x2e\xa3\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38\x19\xef\x46\xa9\xde\xac\xd8"
    "\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d\x8a\x51\xe0\x4b\xcd\xb4\x59\x31"
    "\xc8\x9f\x7e\xc9\xd9\x78\x73\x64\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5\x81\xa0\xff\xfa\x13\x63\xeb"
    "\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e\x2b\x16\xbe\x58\x7d\x47\xa1\xfc"
    "\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce\x45\xcb\x3a\x8f\x95\x16\x04\x28\xaf\xd7\xfb\xca\xbb\x4b\x40\x7e";

__device__ const Pair FIRST_SUMS[4] = {
    {0xC2B2AE3D, 0x9E3779B185EBCA87},
    {0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9},
    {0x85EBCA77C2B2AE63, 0x85EBCA77},
    {0x27D4EB2F165667C5, 0x9E3779B1},
};

// Not inlined, as the time to compile this file counts towards a fill.
__device__ __noinline__ u64 word_at(const u8* unaligned) {
    u64 word = 0;
    for (int index = 7; index >= 0; index--) word = word << 8 | unaligned[index];
    return word;
}

__device__ Pair pair_at(const u8* unaligned) { return {word_at(unaligned), word_at(unaligned + 8)}; }

__device__ u64 halves_product(u64 word) { return (word & 0xFFFFFFFF) * (word >> 32); }

__device__ void accumulate(Pair& sums, Pair data, Pair key) {
    sums.even += data.odd + halves_product(data.even ^ key.even);
    sums.odd += data.even + halves_product(data.odd ^ key.odd);
}

__device__ u64 scrambled(u64 sum, u64 key) { return (sum ^ sum >> 47 ^ key) * 0x9E3779B1; }

__device__ u64 folded(Pair sums, Pair key) {
    const u64 left = sums.even ^ key.even, right = sums.odd ^ key.odd;
    return left * right ^ __umul64hi(left, right);
}

__device__ u64 from_thread(int thread, u64 own) { return __shfl_sync(0xFFFFFFFF, own, thread); }

// Writes half of a digest, from the terms of the first team.
__device__ __noinline__ void finish(u8* half, u64 word, u64 term) {
    for (int thread = 0; thread < 4; thread++) word += from_thread(thread, term);
    word = (word ^ word >> 37) * 0x165667919E3779F9;
    word ^= word >> 32;
    if (threadIdx.x < 8) half[threadIdx.x] = word >> 8 * (7 - threadIdx.x);
}

extern "C" __global__ void digest(Row* rows) {
    Row* const row = rows + blockIdx.x;
    const int team = threadIdx.x / 4, member = threadIdx.x % 4;
    const u64 size = row->input.size, blocks = (size - 1) / BLOCK;
    const u8* const start = row->input.start + member * sizeof(Pair);
    const u8* const secret = SECRET + member * sizeof(Pair);

    u64 keys[STRIPES_IN_BLOCK + 2];
#pragma unroll
    for (int index = 0; index < STRIPES_IN_BLOCK + 2; index++) keys[index] = word_at(secret + 8 * index);

    Pair sums = FIRST_SUMS[member];
    for (u64 first = 0; first < blocks; first += TEAMS) {
        Pair own = {0, 0};
        if (first + team < blocks) {
            const u8* const block = start + (first + team) * BLOCK;
            Pair data[STRIPES_IN_BLOCK];  // all read first, so that the waits for memory overlap
#pragma unroll
            for (int at = 0; at < STRIPES_IN_BLOCK; at++) data[at] = *(const Pair*)(block + STRIPE * at);
#pragma unroll
            for (int at = 0; at < STRIPES_IN_BLOCK; at++) accumulate(own, data[at], {keys[at], keys[at + 1]});
        }
#pragma unroll 1
        for (int next = 0; next < TEAMS && first + next < blocks; next++) {
            sums.even = scrambled(sums.even + from_thread(4 * next + member, own.even), keys[STRIPES_IN_BLOCK]);
            sums.odd = scrambled(sums.odd + from_thread(4 * next + member, own.odd), keys[STRIPES_IN_BLOCK + 1]);
        }
    }
#pragma unroll 1
    for (u64 done = blocks * BLOCK; done + STRIPE < size; done += STRIPE)
        accumulate(sums, pair_at(start + done), pair_at(secret + done % BLOCK / 8));
    accumulate(sums, pair_at(start + size - STRIPE), pair_at(secret + SECRET_BYTES - STRIPE - 7));
    finish(row->digest, ~(size * 0xC2B2AE3D27D4EB4F), folded(sums, pair_at(secret + SECRET_BYTES - STRIPE - 11)));
    finish(row->digest + 8, size * 0x9E3779B185EBCA87, folded(sums, pair_at(secret + 11)));
}
