/* A script's output: a line of JSON for each item. A file's base64 comes on lines of its own, ahead of its item. */

/* Without these caps, output would grow until the deadline. */
#define MAX_OUTPUT_CHARACTERS (16u << 20)
#define MAX_OUTPUT_ITEMS 100000
/* The host checks a line at a time, so that a large file never holds its event loop. Three bytes make four digits. */
#define FILE_LINE_BYTES (3u << 16)

static bool append_base64(Buffer *out, const uint8_t *bytes, size_t length, uint32_t spare)
{
    uint32_t lines = (length + FILE_LINE_BYTES - 1) / FILE_LINE_BYTES;
    if (!buffer_reserve(out, (length + 2) / 3 * 4 + lines + spare))
        return false;
    for (size_t at = 0; at < length; at += FILE_LINE_BYTES) {
        char *line = (char *)out->data + out->length;
        size_t digits = b64_encode(bytes + at, min_uint32(length - at, FILE_LINE_BYTES), line, b64_enc);
        line[digits] = '\n';
        out->length += digits + 1;
    }
    return true;
}

/* emit(item, characters, bytes): only a file has bytes. */
NATIVE(native_emit)
{
    static uint64_t characters, items;
    Buffer line;
    if (characters + JS_VALUE_GET_INT(argv[1]) > MAX_OUTPUT_CHARACTERS || items == MAX_OUTPUT_ITEMS)
        halt(OVER_OUTPUT);
    if (!bridge_encode(&line, argv[0], BRIDGE, "the output"))
        return JS_EXCEPTION;
    bool written = buffer_put(&line, '\n');
    if (written && !JS_IsUndefined(argv[2])) {
        size_t length;
        const uint8_t *bytes = JS_GetUint8Array(ctx, &length, argv[2]);
        written = bytes && append_base64(&mailbox.output, bytes, length, line.length);
    }
    written = written && buffer_append(&mailbox.output, line.data, line.length);
    buffer_free(&line);
    if (!written)
        return JS_EXCEPTION;
    characters += JS_VALUE_GET_INT(argv[1]);
    items++;
    return JS_UNDEFINED;
}
