/* JSON strings, read from and written as UTF-8. */

#define REPLACEMENT_CHARACTER 0xfffd

/* A bit for each byte that is a quote, a backslash, a control character or not ASCII. */
static inline uint32_t special_bytes(v128_t bytes)
{
    v128_t quotes = wasm_i8x16_eq(bytes, wasm_i8x16_const_splat('"'));
    v128_t backslashes = wasm_i8x16_eq(bytes, wasm_i8x16_const_splat('\\'));
    v128_t others = wasm_i8x16_lt(bytes, wasm_i8x16_const_splat(' '));
    return wasm_i8x16_bitmask(wasm_v128_or(wasm_v128_or(quotes, backslashes), others));
}

static inline const uint8_t *skip_plain(const uint8_t *at)
{
    uint32_t special;
    while (!(special = special_bytes(wasm_v128_load(at))))
        at += VECTOR;
    return at + __builtin_ctz(special);
}

/* Read what follows a backslash, and advance. Give -1 if it is no escape. */
static inline int32_t read_escape(const uint8_t **cursor)
{
    uint8_t letter = *(*cursor)++;
    int32_t unit = 0;
    switch (letter) {
    case '"': case '\\': case '/': return letter;
    case 'b': return '\b';
    case 'f': return '\f';
    case 'n': return '\n';
    case 'r': return '\r';
    case 't': return '\t';
    case 'u':
        for (int i = 0; i < 4; i++) {
            int digit = from_hex(*(*cursor)++);
            if (digit < 0)
                return -1;
            unit = unit * 16 + digit;
        }
        return unit;
    default: return -1;
    }
}

/* Read the escape or multi-byte character at which `skip_plain` stopped. Give -1 for anything else. */
static inline int32_t read_special(const uint8_t **cursor)
{
    if (**cursor >= 0x80)
        return utf8_decode(*cursor, cursor);
    return *(*cursor)++ == '\\' ? read_escape(cursor) : -1;
}

/* JSON within a string, as MCP servers send it, has an escaped quote every few bytes. If the next 16 bytes have no other
 * special ones, give a bit for each of their backslashes, and otherwise 0. The last may escape the byte after them. */
static inline uint32_t escaped_quotes(const uint8_t *at)
{
    v128_t bytes = wasm_v128_load(at);
    uint32_t backslashes = wasm_i8x16_bitmask(wasm_i8x16_eq(bytes, wasm_i8x16_const_splat('\\')));
    uint32_t before_quotes = wasm_i8x16_bitmask(wasm_i8x16_eq(wasm_v128_load(at + 1), wasm_i8x16_const_splat('"')));
    bool are_all = !(backslashes & ~before_quotes) && special_bytes(bytes) == ((backslashes | backslashes << 1) & 0xffff);
    return are_all ? backslashes : 0;
}

/* Measure first and then fill, so that the string is allocated once, at its size and width. */
static no_inline JSValue read_mixed_string(const uint8_t **cursor)
{
    uint32_t length = 0, all_bits = 0;
    for (const uint8_t *at = *cursor;;) {
        const uint8_t *stop = skip_plain(at);
        length += stop - at;
        if (*(at = stop) == '"')
            break;
        if (escaped_quotes(at)) {
            for (uint32_t quotes; (quotes = escaped_quotes(at)); at += VECTOR + (quotes >> 15))
                length += VECTOR + (quotes >> 15) - __builtin_popcount(quotes);
            continue;
        }
        int32_t character = read_special(&at);
        if (character < 0)
            return JS_UNINITIALIZED;
        length += 1 + (character > 0xffff);
        all_bits |= character;
    }
    bool wide = all_bits > 0xff;
    JSString *string = js_alloc_string(context, length, wide);
    if (!string)
        return JS_EXCEPTION;
    uint8_t *bytes = str8(string), *end = bytes + length;
    uint16_t *units = str16(string);
    for (const uint8_t *at = *cursor;;) {
        const uint8_t *stop = skip_plain(at);
        if (wide) {
            while (at < stop)
                *units++ = *at++;
        } else {
            copy_short(bytes, at, stop - at);
            bytes += stop - at;
        }
        if (*(at = stop) == '"') {
            *cursor = at + 1;
            break;
        }
        /* Each store writes a whole vector, so the end of the string is left to the other way. */
        const uint8_t *start = at;
        for (uint32_t quotes; !wide && end - bytes > 2 * VECTOR && (quotes = escaped_quotes(at));) {
            uint32_t from = 0, size = VECTOR + (quotes >> 15);
            for (; quotes; quotes &= quotes - 1) {
                wasm_v128_store(bytes, wasm_v128_load(at + from));
                bytes += __builtin_ctz(quotes) - from;
                from = __builtin_ctz(quotes) + 1;
            }
            wasm_v128_store(bytes, wasm_v128_load(at + from));
            bytes += size - from;
            at += size;
        }
        if (at != start)
            continue;
        uint32_t character = read_special(&at);
        if (!wide) {
            *bytes++ = character;
        } else if (character > 0xffff) {
            *units++ = get_hi_surrogate(character);
            *units++ = get_lo_surrogate(character);
        } else {
            *units++ = character;
        }
    }
    if (!wide)
        *bytes = 0;
    return JS_MKPTR(JS_TAG_STRING, string);
}

/* Read from after an opening quote to after the closing one. Give JS_UNINITIALIZED if the text is malformed. */
static inline JSValue read_string(const uint8_t **cursor)
{
    const uint8_t *start = *cursor, *end = skip_plain(start);
    if (*end != '"')
        return read_mixed_string(cursor);
    JSString *string = js_alloc_string(context, end - start, 0);
    if (!string)
        return JS_EXCEPTION;
    copy_short(str8(string), start, end - start);
    str8(string)[end - start] = 0;
    *cursor = end + 1;
    return JS_MKPTR(JS_TAG_STRING, string);
}

static inline uint8_t *write_character(uint8_t *to, uint32_t character)
{
    static const char LETTERS[' '] = {['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't'};
    if (character == '"' || character == '\\' || (character < ' ' && LETTERS[character])) {
        *to++ = '\\';
        *to++ = character < ' ' ? LETTERS[character] : character;
    } else if (character < ' ' || is_surrogate(character)) {
        *to++ = '\\';
        *to++ = 'u';
        for (int shift = 12; shift >= 0; shift -= 4)
            *to++ = "0123456789abcdef"[(character >> shift) & 15];
    } else {
        to += utf8_encode(to, character);
    }
    return to;
}

static no_inline bool write_any_string(Buffer *out, JSString *string, bool mend)
{
    const uint8_t *bytes = str8(string);
    const uint16_t *units = str16(string);
    uint32_t length = string->len, i = 0;
    if (!buffer_reserve(out, length + 2 + 2 * VECTOR))
        return false;
    out->data[out->length++] = '"';
    while (i < length) {
        if (!buffer_reserve(out, 2 * VECTOR))
            return false;
        v128_t next = !string->is_wide_char ? wasm_v128_load(bytes + i)
                    : wasm_u8x16_narrow_i16x8(wasm_v128_load(units + i), wasm_v128_load(units + i + VECTOR / 2));
        uint32_t plain = min_uint32(__builtin_ctz(special_bytes(next) | 1 << VECTOR), length - i);
        wasm_v128_store(out->data + out->length, next);
        out->length += plain;
        i += plain;
        if (plain == VECTOR || i == length)
            continue;
        uint32_t character = string->is_wide_char ? units[i++] : bytes[i++];
        if (is_hi_surrogate(character) && i < length && is_lo_surrogate(units[i]))
            character = from_surrogate(character, units[i++]);
        else if (mend && is_surrogate(character))
            character = REPLACEMENT_CHARACTER;
        out->length = write_character(out->data + out->length, character) - out->data;
    }
    return buffer_put(out, '"');
}

/* With `mend`, half a surrogate pair becomes U+FFFD. Without, it is escaped. */
static ALWAYS_INLINE bool write_string(Buffer *out, JSString *string, bool mend)
{
    /* Most keys and many values are short and need no escape. */
    uint32_t length = string->len;
    if (length > VECTOR || string->is_wide_char || out->capacity - out->length < VECTOR + 2)
        return write_any_string(out, string, mend);
    v128_t bytes = wasm_v128_load(str8(string));
    if (special_bytes(bytes) & ((1 << length) - 1))
        return write_any_string(out, string, mend);
    uint8_t *to = out->data + out->length;
    wasm_v128_store(to + 1, bytes);
    to[0] = to[length + 1] = '"';
    out->length += length + 2;
    return true;
}
