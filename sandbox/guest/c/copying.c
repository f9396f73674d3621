/* Short copies. `memory.copy` leaves compiled code, which costs more than moving a few bytes here. */

#define VECTOR 16

static inline __attribute__((always_inline)) void copy_short(uint8_t *to, const uint8_t *from, uint32_t length)
{
    if (length > 4 * VECTOR) {
        memcpy(to, from, length);
    } else if (length >= VECTOR) {
        for (uint32_t i = 0; i + VECTOR < length; i += VECTOR)
            wasm_v128_store(to + i, wasm_v128_load(from + i));
        wasm_v128_store(to + length - VECTOR, wasm_v128_load(from + length - VECTOR));
    } else if (length >= 8) {
        memcpy(to, from, 8);
        memcpy(to + length - 8, from + length - 8, 8);
    } else if (length >= 4) {
        memcpy(to, from, 4);
        memcpy(to + length - 4, from + length - 4, 4);
    } else if (length) {
        to[0] = from[0];
        to[length / 2] = from[length / 2];
        to[length - 1] = from[length - 1];
    }
}

static void *copy_any(void *to, const void *from, size_t length)
{
    copy_short(to, from, length);
    return to;
}

#define memcpy(to, from, length) \
    (__builtin_constant_p(length) ? __builtin_memcpy(to, from, length) : copy_any(to, from, length))
