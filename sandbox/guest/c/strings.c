/* The usual cases of work on text: finding a character, filling a template, writing a number, and testing a pattern.
 * Each leaves the other cases to QuickJS. */

#define MAX_TEMPLATE_BYTES 512
#define MAX_FIXED_PLACES 18
#define MAX_TEST_REGISTERS 64

/* Behind `indexOf`, `includes`, `split` and `replaceAll`. */
static int find_character(JSString *string, int character, int from)
{
    int width = string->is_wide_char, length = string->len;
    if (character >> 8 >> 8 * width)
        return -1;
    const uint8_t *bytes = strv(string);
    for (; from < length; from += VECTOR >> width) {
        v128_t next = wasm_v128_load(bytes + (from << width));
        uint32_t found = width ? wasm_i16x8_bitmask(wasm_i16x8_eq(next, wasm_i16x8_splat(character)))
                               : wasm_i8x16_bitmask(wasm_i8x16_eq(next, wasm_i8x16_splat(character)));
        if (found)
            return (from += __builtin_ctz(found)) < length ? from : -1;
    }
    return -1;
}

/* Give the end of a part that is a string of bytes or an integer, or NULL if it is another or does not fit. */
static ALWAYS_INLINE char *write_part(char *at, const char *end, JSValueConst part)
{
    if (JS_VALUE_GET_TAG(part) == JS_TAG_INT)
        return end - at < NUMBER_TEXT_SIZE ? NULL : at + i32toa(at, JS_VALUE_GET_INT(part));
    JSString *string = JS_VALUE_GET_STRING(part);
    if (JS_VALUE_GET_TAG(part) != JS_TAG_STRING || string->is_wide_char || string->len > end - at)
        return NULL;
    copy_short((uint8_t *)at, str8(string), string->len);
    return at + string->len;
}

/* Not inlined, since its buffer would stay on the stack while QuickJS calls a part's `toString`. */
static no_inline JSValue join_short_parts(JSValueConst first, int count, JSValueConst *parts)
{
    char text[MAX_TEMPLATE_BYTES], *at = write_part(text, endof(text), first);
    for (int i = 0; at && i < count; i++)
        at = write_part(at, endof(text), parts[i]);
    return at > text ? js_new_string8_len(context, text, at - text) : JS_UNINITIALIZED;
}

/* `concat`, which a template calls. With a number among the parts, QuickJS would make a new string for each. */
NATIVE(concatenate)
{
    JSValue joined = join_short_parts(self, argc, argv);
    return JS_IsUninitialized(joined) ? js_string_concat(ctx, self, argc, argv) : joined;
}

/* Write a number as `toFixed` does, if its bits fit 64-bit arithmetic. Give the length, or 0. */
static int format_fixed(char *text, double number, int places)
{
    uint64_t bits = float64_as_uint64(fabs(number));
    int shift = EXPONENT_BIAS - (int)(bits >> 52);
    if (shift < 1 || shift > 60 || places > MAX_FIXED_PLACES)
        return 0;
    uint64_t mantissa = (bits & (HIDDEN_BIT - 1)) | HIDDEN_BIT, one = 1ull << shift;
    uint64_t whole = mantissa >> shift, fraction = mantissa & (one - 1), digits = 0, carry_at = 1;
    for (int i = 0; i < places; i++, carry_at *= 10) {
        fraction *= 10;
        digits = digits * 10 + (fraction >> shift);
        fraction &= one - 1;
    }
    digits += 2 * fraction >= one;
    char *at = text;
    if (number < 0)
        *at++ = '-';
    at += u64toa(at, whole + (digits == carry_at));
    if (!places)
        return at - text;
    *at = '.';
    for (int i = places; i; i--, digits /= 10)
        at[i] = '0' + digits % 10;
    return at + 1 + places - text;
}

/* QuickJS writes every double with arithmetic of any length. */
static int format_number(char *text, double number, int radix, int places, int flags, JSDTOATempMem *scratch)
{
    if (radix == 10 && flags == JS_DTOA_FORMAT_FREE && isfinite(number))
        return format_double(text, number, 0);
    int length = radix == 10 && flags == JS_DTOA_FORMAT_FRAC ? format_fixed(text, number, places) : 0;
    return length ? length : js_dtoa(text, number, radix, places, flags, scratch);
}

/* The function with which regular expressions begin. A script may give them another `exec`. */
static JSValue stock_exec;

/* Say whether a pattern matches, or give -1 if that takes more than a look. */
static no_inline int look_for_match(JSValueConst expression, JSValueConst subject)
{
    JSObject *p = JS_VALUE_GET_OBJ(expression), *prototype = JS_VALUE_GET_OBJ(context->class_proto[JS_CLASS_REGEXP]);
    JSProperty *exec;
    /* This shape has `lastIndex` alone. */
    if (!JS_IsObject(expression) || p->class_id != JS_CLASS_REGEXP || p->shape != context->regexp_shape ||
        JS_VALUE_GET_TAG(p->prop[0].u.value) != JS_TAG_INT || JS_VALUE_GET_TAG(subject) != JS_TAG_STRING)
        return -1;
    JSShapeProperty *found = find_own_property(&exec, prototype, JS_ATOM_exec);
    if (!found || found->flags & JS_PROP_TMASK || exec->u.value != stock_exec)
        return -1;
    const uint8_t *program = str8(p->u.regexp.bytecode);
    uint8_t *registers[MAX_TEST_REGISTERS];
    if (lre_get_flags(program) & (LRE_FLAG_GLOBAL | LRE_FLAG_STICKY) || lre_get_alloc_count(program) > countof(registers))
        return -1;
    JSString *text = JS_VALUE_GET_STRING(subject);
    return match_from(registers, program, strv(text), 0, text->len, text->is_wide_char, context);
}

/* `test`. QuickJS would build the whole match, and drop it. */
NATIVE(test_pattern)
{
    int matches = look_for_match(self, argv[0]);
    return matches < 0 ? js_regexp_test(ctx, self, argc, argv) : js_bool(matches);
}

static void replace_text_methods(void)
{
    stock_exec = JS_GetProperty(context, context->class_proto[JS_CLASS_REGEXP], JS_ATOM_exec);
    method_of(JS_CLASS_STRING, "concat")->generic = concatenate;
    method_of(JS_CLASS_REGEXP, "test")->generic = test_pattern;
}
