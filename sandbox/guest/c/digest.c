/* SHA-1, SHA-256, SHA-384 and SHA-512 (FIPS 180-4), for `crypto.subtle.digest`. */

/* The first 64 bits after the point of the first primes' roots. SHA-256 takes the upper half of each. */
static const uint64_t SQUARE_ROOTS[16] = {
    0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b, 0xa54ff53a5f1d36f1,
    0x510e527fade682d1, 0x9b05688c2b3e6c1f, 0x1f83d9abfb41bd6b, 0x5be0cd19137e2179,
    0xcbbb9d5dc1059ed8, 0x629a292a367cd507, 0x9159015a3070dd17, 0x152fecd8f70e5939,
    0x67332667ffc00b31, 0x8eb44a8768581511, 0xdb0c2e0d64f98fa7, 0x47b5481dbefa4fa4,
};
static const uint64_t CUBE_ROOTS[80] = {
    0x428a2f98d728ae22, 0x7137449123ef65cd, 0xb5c0fbcfec4d3b2f, 0xe9b5dba58189dbbc,
    0x3956c25bf348b538, 0x59f111f1b605d019, 0x923f82a4af194f9b, 0xab1c5ed5da6d8118,
    0xd807aa98a3030242, 0x12835b0145706fbe, 0x243185be4ee4b28c, 0x550c7dc3d5ffb4e2,
    0x72be5d74f27b896f, 0x80deb1fe3b1696b1, 0x9bdc06a725c71235, 0xc19bf174cf692694,
    0xe49b69c19ef14ad2, 0xefbe4786384f25e3, 0x0fc19dc68b8cd5b5, 0x240ca1cc77ac9c65,
    0x2de92c6f592b0275, 0x4a7484aa6ea6e483, 0x5cb0a9dcbd41fbd4, 0x76f988da831153b5,
    0x983e5152ee66dfab, 0xa831c66d2db43210, 0xb00327c898fb213f, 0xbf597fc7beef0ee4,
    0xc6e00bf33da88fc2, 0xd5a79147930aa725, 0x06ca6351e003826f, 0x142929670a0e6e70,
    0x27b70a8546d22ffc, 0x2e1b21385c26c926, 0x4d2c6dfc5ac42aed, 0x53380d139d95b3df,
    0x650a73548baf63de, 0x766a0abb3c77b2a8, 0x81c2c92e47edaee6, 0x92722c851482353b,
    0xa2bfe8a14cf10364, 0xa81a664bbc423001, 0xc24b8b70d0f89791, 0xc76c51a30654be30,
    0xd192e819d6ef5218, 0xd69906245565a910, 0xf40e35855771202a, 0x106aa07032bbd1b8,
    0x19a4c116b8d2d0c8, 0x1e376c085141ab53, 0x2748774cdf8eeb99, 0x34b0bcb5e19b48a8,
    0x391c0cb3c5c95a63, 0x4ed8aa4ae3418acb, 0x5b9cca4f7763e373, 0x682e6ff3d6b2b8a3,
    0x748f82ee5defb2fc, 0x78a5636f43172f60, 0x84c87814a1f0ab72, 0x8cc702081a6439ec,
    0x90befffa23631e28, 0xa4506cebde82bde9, 0xbef9a3f7b2c67915, 0xc67178f2e372532b,
    0xca273eceea26619c, 0xd186b8c721c0c207, 0xeada7dd6cde0eb1e, 0xf57d4f7fee6ed178,
    0x06f067aa72176fba, 0x0a637dc5a2c898a6, 0x113f9804bef90dae, 0x1b710b35131c471b,
    0x28db77f523047d84, 0x32caab7b40c72493, 0x3c9ebe0a15c9bebc, 0x431d67c49c100d4c,
    0x4cc5d4becb3e42b6, 0x597f299cfc657e2a, 0x5fcb6fab3ad6faec, 0x6c44198c4a475817,
};

typedef union {
    uint32_t narrow[8];
    uint64_t wide[8];
} DigestState;

static void mix_sha1(DigestState *state, const uint8_t *block)
{
    uint32_t words[80], *sums = state->narrow;
    for (int i = 0; i < 16; i++)
        words[i] = __builtin_bswap32(get_u32(block + 4 * i));
    for (int i = 16; i < 80; i++)
        words[i] = __builtin_rotateleft32(words[i - 3] ^ words[i - 8] ^ words[i - 14] ^ words[i - 16], 1);
    uint32_t a = sums[0], b = sums[1], c = sums[2], d = sums[3], e = sums[4];
#pragma unroll
    for (int i = 0; i < 80; i++) {
        uint32_t mixed = i < 20 ? (d ^ (b & (c ^ d))) + 0x5a827999
                       : i < 40 ? (b ^ c ^ d) + 0x6ed9eba1
                       : i < 60 ? ((b & c) | (d & (b | c))) + 0x8f1bbcdc
                       : (b ^ c ^ d) + 0xca62c1d6;
        mixed += __builtin_rotateleft32(a, 5) + e + words[i];
        e = d, d = c, c = __builtin_rotateleft32(b, 30), b = a, a = mixed;
    }
    sums[0] += a, sums[1] += b, sums[2] += c, sums[3] += d, sums[4] += e;
}

#define ROTATED(bits, x, by) __builtin_rotateright##bits(x, by)
#define SMALL_SIGMA(bits, x, first, second, shift) (ROTATED(bits, x, first) ^ ROTATED(bits, x, second) ^ (x) >> shift)
#define BIG_SIGMA(bits, x, first, second, third) \
    (ROTATED(bits, x, first) ^ ROTATED(bits, x, second) ^ ROTATED(bits, x, third))

/* The two sizes of SHA-2 differ only in their words, their rounds and how far they rotate. */
#define MIX_SHA2(bits, sums, rounds, early_sigma, late_sigma, sigma_of_a, sigma_of_e) \
    uint##bits##_t words[rounds]; \
    for (int i = 0; i < 16; i++) \
        words[i] = __builtin_bswap##bits(get_u##bits(block + bits / 8 * i)); \
    for (int i = 16; i < rounds; i++) { \
        uint##bits##_t early = words[i - 15], late = words[i - 2]; \
        words[i] = words[i - 16] + early_sigma + words[i - 7] + late_sigma; \
    } \
    uint##bits##_t a = sums[0], b = sums[1], c = sums[2], d = sums[3], e = sums[4], f = sums[5], g = sums[6], h = sums[7]; \
    _Pragma("unroll 8") for (int i = 0; i < rounds; i++) { \
        uint##bits##_t mixed = h + sigma_of_e + (g ^ (e & (f ^ g))) + (CUBE_ROOTS[i] >> (64 - bits)) + words[i]; \
        h = g, g = f, f = e, e = d + mixed; \
        mixed += sigma_of_a + ((a & b) | (c & (a | b))); \
        d = c, c = b, b = a, a = mixed; \
    } \
    sums[0] += a, sums[1] += b, sums[2] += c, sums[3] += d, sums[4] += e, sums[5] += f, sums[6] += g, sums[7] += h

static void mix_sha256(DigestState *state, const uint8_t *block)
{
    MIX_SHA2(32, state->narrow, 64, SMALL_SIGMA(32, early, 7, 18, 3), SMALL_SIGMA(32, late, 17, 19, 10),
             BIG_SIGMA(32, a, 2, 13, 22), BIG_SIGMA(32, e, 6, 11, 25));
}

static void mix_sha512(DigestState *state, const uint8_t *block)
{
    MIX_SHA2(64, state->wide, 80, SMALL_SIGMA(64, early, 1, 8, 7), SMALL_SIGMA(64, late, 19, 61, 6),
             BIG_SIGMA(64, a, 28, 34, 39), BIG_SIGMA(64, e, 14, 18, 41));
}

static DigestState first_digest_state(uint32_t size)
{
    DigestState state = {.narrow = {0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476, 0xc3d2e1f0}};
    for (int i = 0; i < 8; i++) {
        if (size == 32)
            state.narrow[i] = SQUARE_ROOTS[i] >> 32;
        else if (size > 32)
            state.wide[i] = SQUARE_ROOTS[size == 48 ? 8 + i : i];
    }
    return state;
}

/* digest(bytes, size): an ArrayBuffer of that size, which is 20, 32, 48 or 64 and so names the algorithm. */
NATIVE(native_digest)
{
    size_t length;
    const uint8_t *bytes = JS_GetUint8Array(ctx, &length, argv[0]);
    if (!bytes)
        return JS_EXCEPTION;
    uint32_t size = min_uint32(JS_VALUE_GET_INT(argv[1]), sizeof(DigestState));
    uint32_t word = size > 32 ? 8 : 4, block = 16 * word, rest = length % block;
    void (*mix)(DigestState *, const uint8_t *) = size > 32 ? mix_sha512 : size == 32 ? mix_sha256 : mix_sha1;
    DigestState state = first_digest_state(size);
    for (size_t at = 0; at < length - rest; at += block)
        mix(&state, bytes + at);

    /* The message ends with a one bit, and then two words that hold its length in bits. */
    uint8_t ending[256] = {0}, digest[sizeof state];
    uint32_t ending_size = rest + 1 + 2 * word > block ? 2 * block : block;
    memcpy(ending, bytes + length - rest, rest);
    ending[rest] = 0x80;
    put_u64(ending + ending_size - 8, __builtin_bswap64((uint64_t)length * 8));
    for (uint32_t at = 0; at < ending_size; at += block)
        mix(&state, ending + at);

    /* Wasm's words are little-endian, and a digest's are big-endian. */
    for (uint32_t i = 0; i < size; i++)
        digest[i] = ((const uint8_t *)&state)[i ^ (word - 1)];
    return JS_NewArrayBufferCopy(ctx, digest, size);
}
