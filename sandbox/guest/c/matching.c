/* Regular expressions. QuickJS tries each position in turn, so one that begins with a plain character is first taken
 * to where that occurs. */

enum {
#define DEF(name, size) REGEXP_##name,
#include "libregexp-opcode.h"
#undef DEF
};

/* After its header, a program that is not sticky has a loop over positions: a split, `any` and a jump back. */
#define PROGRAM_START 8
#define POSITION_LOOP_BYTES 11

/* Give the character with which every match begins, or -1. A choice or an optional part would begin with a split. */
static int first_character(const uint8_t *program)
{
    if (lre_get_flags(program) & LRE_FLAG_STICKY)
        return -1;
    const uint8_t *at = program + PROGRAM_START + POSITION_LOOP_BYTES;
    while (*at == REGEXP_save_start)
        at += 2;
    return *at == REGEXP_char && get_u16(at + 1) < 256 ? at[1] : -1;
}

/* `width` is 0 for a string of bytes. */
static int match_from(uint8_t **captures, const uint8_t *program, const uint8_t *text, int start, int length, int width,
                      void *state)
{
    int first = width ? -1 : first_character(program);
    if (first >= 0) {
        uint32_t found = 0;
        for (; start < length && !found; start += found ? __builtin_ctz(found) : VECTOR)
            found = wasm_i8x16_bitmask(wasm_i8x16_eq(wasm_v128_load(text + start), wasm_i8x16_splat(first)));
        if (start >= length)
            return 0;
    }
    return (lre_exec)(captures, program, text, start, length, width, state);
}
