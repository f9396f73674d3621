/* Our codec as JavaScript functions. The prelude puts them behind `JSON.parse` and `JSON.stringify`. */

#define NATIVE(name) static JSValue name(JSContext *ctx, JSValueConst self, int argc, JSValueConst *argv)

static bool is_ascii(const uint8_t *bytes, uint32_t length)
{
    v128_t seen = wasm_i8x16_const_splat(0);
    uint32_t i = 0, tail = 0;
    for (; i + VECTOR <= length; i += VECTOR)
        seen = wasm_v128_or(seen, wasm_v128_load(bytes + i));
    for (; i < length; i++)
        tail |= bytes[i];
    return !wasm_i8x16_bitmask(seen) && tail < 0x80;
}

/* Takes the buffer. Empty text gives undefined. */
static JSValue take_as_string(Buffer *text)
{
    JSValue string = !text->length ? JS_UNDEFINED
                   : is_ascii(text->data, text->length) ? js_new_string8_len(context, (const char *)text->data, text->length)
                   : JS_NewStringLen(context, (const char *)text->data, text->length);
    buffer_free(text);
    return string;
}

/* Do as JS_ToCStringLen, which looks at an ASCII string a byte at a time before it gives that string's own bytes. */
static const char *to_utf8(size_t *length, JSValueConst value)
{
    JSString *string = JS_VALUE_GET_TAG(value) == JS_TAG_STRING ? JS_VALUE_GET_STRING(value) : NULL;
    if (!string || string->is_wide_char || string->kind != JS_STRING_KIND_NORMAL || !is_ascii(str8(string), string->len))
        return JS_ToCStringLen(context, length, value);
    js_dup(value);
    *length = string->len;
    return (const char *)str8(string);
}

/* parse(text, reviver) */
NATIVE(native_parse)
{
    size_t length;
    const char *text = to_utf8(&length, argv[0]);
    JSValue value = !text ? JS_EXCEPTION
                  : JS_IsFunction(ctx, argv[1]) ? json_revive(text, length, argv[1])
                  : json_decode(text, length, INT_MAX);
    JS_FreeCString(ctx, text);
    return value;
}

/* stringify(holder, replacer, keys, gap): the value is `holder[""]`, and the other three may be undefined. */
NATIVE(native_stringify)
{
    Encoder encoder = {.rules = STANDARD, .replacer = argv[1]};
    JSValue result = JS_EXCEPTION, value = JS_GetProperty(ctx, argv[0], JS_ATOM_empty_string);
    JSAtom *listed = NULL;
    uint32_t count;
    if (!JS_IsUndefined(argv[2])) {
        if (js_get_length32(ctx, &count, argv[2]) || !(listed = js_calloc(ctx, count + 1, sizeof *listed)))
            goto done;
        for (encoder.listed_keys = listed; encoder.listed_count < count; encoder.listed_count++) {
            JSValue key = JS_GetPropertyUint32(ctx, argv[2], encoder.listed_count);
            listed[encoder.listed_count] = JS_ValueToAtom(ctx, key);
            JS_FreeValue(ctx, key);
            if (listed[encoder.listed_count] == JS_ATOM_NULL)
                goto done;
        }
    }
    if (!JS_IsUndefined(argv[3]) && !(encoder.gap = JS_ToCStringLen(ctx, &encoder.gap_length, argv[3])))
        goto done;
    if (json_encode(&encoder, argv[0], value))
        result = take_as_string(&encoder.out);
done:
    while (encoder.listed_count)
        JS_FreeAtom(ctx, listed[--encoder.listed_count]);
    js_free(ctx, listed);
    JS_FreeCString(ctx, encoder.gap);
    JS_FreeValue(ctx, value);
    buffer_free(&encoder.out);
    return result;
}

/* encode(value, subject, mustBeFinite): JSON text by the bridge's rules. */
NATIVE(native_encode)
{
    Buffer json;
    const char *subject = JS_ToCString(ctx, argv[1]);
    bool encoded = subject && bridge_encode(&json, argv[0], JS_ToBool(ctx, argv[2]) ? BRIDGE_FINITE : BRIDGE, subject);
    JSValue text = encoded ? take_as_string(&json) : JS_EXCEPTION;
    JS_FreeCString(ctx, subject);
    return text;
}
