/* ChaCha20 (RFC 8439) under the run's seed, so that `crypto` repeats in a replay and cannot be guessed.
 * `Math.random` gives away its state, which is the seed's first 8 bytes. The other 24 stay secret. */

static void quarter_round(uint32_t *x, int a, int b, int c, int d)
{
    x[a] += x[b], x[d] = __builtin_rotateleft32(x[d] ^ x[a], 16);
    x[c] += x[d], x[b] = __builtin_rotateleft32(x[b] ^ x[c], 12);
    x[a] += x[b], x[d] = __builtin_rotateleft32(x[d] ^ x[a], 8);
    x[c] += x[d], x[b] = __builtin_rotateleft32(x[b] ^ x[c], 7);
}

static void next_random_block(uint32_t block[16])
{
    static uint64_t counter;
    uint32_t start[16] = {0};
    memcpy(start, "expand 32-byte k", 16);
    memcpy(start + 4, settings.seed, sizeof settings.seed);
    memcpy(start + 12, &counter, sizeof counter);
    counter++;
    memcpy(block, start, sizeof start);
    for (int round = 0; round < 20; round++) {
        int slant = round % 2;  /* columns, then diagonals */
        for (int i = 0; i < 4; i++)
            quarter_round(block, i, 4 + (i + slant) % 4, 8 + (i + 2 * slant) % 4, 12 + (i + 3 * slant) % 4);
    }
    for (int i = 0; i < 16; i++)
        block[i] += start[i];
}

/* fillRandom(bytes) */
NATIVE(native_fill_random)
{
    size_t length;
    uint8_t *bytes = JS_GetUint8Array(ctx, &length, argv[0]);
    if (!bytes)
        return JS_EXCEPTION;
    uint32_t block[16];
    for (size_t at = 0; at < length; at += sizeof block) {
        next_random_block(block);
        memcpy(bytes + at, block, min_uint32(sizeof block, length - at));
    }
    return JS_UNDEFINED;
}
