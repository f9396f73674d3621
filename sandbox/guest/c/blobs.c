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

static void *resize_bytes(JSRuntime *rt, void *opaque, void *bytes, size_t size)
{
    if (size)
        return realloc(bytes, size);
    free(bytes);
    return NULL;
}

/* encodeBytes(value, subject): as `encode`, but in UTF-8. As a string, one wide character would double its size. */
NATIVE(native_encode_bytes)
{
    Buffer json;
    const char *subject = JS_ToCString(ctx, argv[1]);
    bool encoded = subject && bridge_encode(&json, argv[0], BRIDGE, subject);
    JS_FreeCString(ctx, subject);
    if (!encoded)
        return JS_EXCEPTION;
    /* Gives back what the buffer had in reserve, and keeps the zero byte that the decoder needs. */
    uint8_t *data = json.length ? realloc(json.data, json.length + 1) : NULL;
    if (!data) {
        bool is_empty = !json.length;
        buffer_free(&json);
        return is_empty ? JS_UNDEFINED : JS_ThrowOutOfMemory(ctx);
    }
    data[json.length] = 0;
    return JS_NewUint8Array(ctx, data, json.length, resize_bytes, NULL, false);
}

/* parseBytes(bytes): the bytes are some that `encodeBytes` gave. */
NATIVE(native_parse_bytes)
{
    size_t length;
    const uint8_t *json = JS_GetUint8Array(ctx, &length, argv[0]);
    return json ? json_decode((const char *)json, length, INT_MAX) : JS_EXCEPTION;
}

/* attach(bytes): the worker sends them after the returned value, from where they lie. */
NATIVE(native_attach)
{
    size_t length;
    uint8_t *json = JS_GetUint8Array(ctx, &length, argv[0]);
    Buffer attachment = {json, length, length};
    return json && buffer_append(&mailbox.attachments, &attachment, sizeof attachment) ? js_uint32(length) : JS_EXCEPTION;
}
