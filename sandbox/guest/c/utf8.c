/* UTF-8 for `TextEncoder` and `TextDecoder`. QuickJS's own conversions let surrogates through. */

/* toUtf8(text): the text must be well formed. */
NATIVE(native_to_utf8)
{
    size_t length;
    const char *text = JS_ToCStringLen(ctx, &length, argv[0]);
    JSValue bytes = text ? JS_NewUint8ArrayCopy(ctx, (const uint8_t *)text, length) : JS_EXCEPTION;
    JS_FreeCString(ctx, text);
    return bytes;
}

/* Give how many bytes could belong to the character that starts here, and set how many it needs. */
static uint32_t fitting_bytes(const uint8_t *at, const uint8_t *end, uint32_t *needed)
{
    uint8_t lead = *at;
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    *needed = lead < 0x80 ? 1 : lead < 0xC2 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : lead < 0xF5 ? 4 : 0;
    uint32_t count = 1;
    for (; count < *needed && at + count < end && at[count] >= low && at[count] <= high; count++)
        low = 0x80, high = 0xBF;
    return count;
}

/* fromUtf8(bytes, moreFollows): [text, bytes used, whether any was replaced]. */
NATIVE(native_from_utf8)
{
    size_t length;
    const uint8_t *start = JS_GetUint8Array(ctx, &length, argv[0]), *at = start, *sound = start;
    if (!start)
        return JS_EXCEPTION;
    const uint8_t *end = start + length;
    Buffer text = {0};
    bool fits = true;
    while (at < end && fits) {
        uint32_t needed, count = fitting_bytes(at, end, &needed);
        if (count < needed && at + count == end && JS_ToBool(ctx, argv[1]))
            break;
        if (count != needed) {
            fits = buffer_append(&text, sound, at - sound) && buffer_append(&text, "\xEF\xBF\xBD", 3);
            sound = at + count;
        }
        at += count;
    }
    fits = fits && buffer_append(&text, sound, at - sound);
    JSValue string = fits ? JS_NewStringLen(ctx, (const char *)text.data, text.length) : JS_EXCEPTION;
    buffer_free(&text);
    JSValue parts[] = {string, js_int32(at - start), js_bool(sound != start)};
    return JS_IsException(string) ? string : JS_NewArrayFrom(ctx, countof(parts), parts);
}
