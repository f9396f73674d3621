/* Bytes that are too large to send ahead or to put in the report: large stored values, and the source of modules. */

/* Give the blob of this name, which ends in a zero byte that its length leaves out. */
static bool fetch_blob(JSValueConst name, Buffer *blob)
{
    size_t length;
    const char *text = JS_ToCStringLen(context, &length, name);
    if (!text)
        return false;
    uint32_t size = mailbox.fetch(FETCH_ASK, (uint8_t *)text, length);
    JS_FreeCString(context, text);
    if (size == NO_BLOB) {
        JS_ThrowReferenceError(context, "This run has no blobs");
        return false;
    }
    if (!(*blob = (Buffer){js_malloc(context, size + 1), size, size + 1}).data)
        return false;
    mailbox.fetch(FETCH_TAKE, blob->data, size);
    blob->data[size] = 0;
    return true;
}

/* fetchJson(name): the value that a blob holds. */
NATIVE(native_fetch_json)
{
    Buffer json;
    if (!fetch_blob(argv[0], &json))
        return JS_EXCEPTION;
    JSValue value = json_decode((const char *)json.data, json.length, INT_MAX);
    js_free(ctx, json.data);
    return value;
}

/* attach(text): the worker sends its UTF-8 after the returned value. Gives how many bytes that is. */
NATIVE(native_attach)
{
    /* ASCII is not copied. Nothing is freed, since the VM is about to be discarded. */
    size_t length;
    const char *text = JS_ToCStringLen(ctx, &length, argv[0]);
    Buffer attachment = {(uint8_t *)text, length, length};
    return text && buffer_append(&mailbox.attachments, &attachment, sizeof attachment) ? js_uint32(length) : JS_EXCEPTION;
}

/* utf8Length(text) */
NATIVE(native_utf8_length)
{
    size_t length;
    const char *text = JS_ToCStringLen(ctx, &length, argv[0]);
    JS_FreeCString(ctx, text);
    return text ? js_uint32(length) : JS_EXCEPTION;
}
