/* The few wasm vector operations that the codec uses, for a native build. */

typedef struct { uint8_t lane[16]; } v128_t;

#define EACH_LANE(value) ({ v128_t out; for (int i = 0; i < 16; i++) out.lane[i] = (value); out; })

/* The codec may load up to 31 bytes past the end of a block, which the guest's heap allows for. No further. */
__attribute__((no_sanitize("address"))) static v128_t wasm_v128_load(const void *from)
{
    const volatile uint8_t *bytes = from;
    int back = 0;
    while (__asan_address_is_poisoned(bytes - back))
        if (++back > 16)
            abort();
    return EACH_LANE(bytes[i]);
}

static void wasm_v128_store(void *to, v128_t a) { memcpy(to, &a, sizeof a); }
static v128_t wasm_i8x16_const_splat(int8_t a) { return EACH_LANE(a); }
static v128_t wasm_i8x16_splat(int8_t a) { return EACH_LANE(a); }
static v128_t wasm_i16x8_splat(int16_t a) { return EACH_LANE(a >> i % 2 * 8); }
static v128_t wasm_i16x8_eq(v128_t a, v128_t b) { return EACH_LANE(-!memcmp(a.lane + (i & ~1), b.lane + (i & ~1), 2)); }
static v128_t wasm_v128_or(v128_t a, v128_t b) { return EACH_LANE(a.lane[i] | b.lane[i]); }
static v128_t wasm_i8x16_eq(v128_t a, v128_t b) { return EACH_LANE(-(a.lane[i] == b.lane[i])); }
static v128_t wasm_i8x16_lt(v128_t a, v128_t b) { return EACH_LANE(-((int8_t)a.lane[i] < (int8_t)b.lane[i])); }

static v128_t wasm_u8x16_narrow_i16x8(v128_t low, v128_t high)
{
    int16_t units[16];
    memcpy(units, &low, sizeof low);
    memcpy(units + 8, &high, sizeof high);
    return EACH_LANE(units[i] < 0 ? 0 : units[i] > 255 ? 255 : units[i]);
}

static uint32_t wasm_i8x16_bitmask(v128_t a)
{
    uint32_t mask = 0;
    for (int i = 0; i < 16; i++)
        mask |= (a.lane[i] >> 7) << i;
    return mask;
}
