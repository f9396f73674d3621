/* Growable bytes. Functions that return false have thrown "out of memory". */

/* The worker reads these three fields, in this order. */
typedef struct {
    uint8_t *data;
    uint32_t length, capacity;
} Buffer;

static no_inline bool buffer_grow(Buffer *buffer, uint32_t extra)
{
    uint64_t needed = (uint64_t)buffer->length + extra, generous = needed + needed / 2 + 512;
    uint8_t *data = generous < INT32_MAX ? realloc(buffer->data, generous) : NULL;
    if (!data && needed < INT32_MAX)
        data = realloc(buffer->data, needed);
    if (!data) {
        JS_ThrowOutOfMemory(context);
        return false;
    }
    buffer->data = data;
    buffer->capacity = malloc_usable_size(data);
    return true;
}

static ALWAYS_INLINE bool buffer_reserve(Buffer *buffer, uint32_t extra)
{
    return likely(extra <= buffer->capacity - buffer->length) || buffer_grow(buffer, extra);
}

static ALWAYS_INLINE bool buffer_append(Buffer *buffer, const void *bytes, uint32_t length)
{
    if (!buffer_reserve(buffer, length))
        return false;
    /* An empty buffer has no address. */
    if (length)
        memcpy(buffer->data + buffer->length, bytes, length);
    buffer->length += length;
    return true;
}

static ALWAYS_INLINE bool buffer_put(Buffer *buffer, uint8_t byte) { return buffer_append(buffer, &byte, 1); }
static inline bool buffer_print(Buffer *buffer, const char *text) { return buffer_append(buffer, text, strlen(text)); }

static void buffer_free(Buffer *buffer)
{
    free(buffer->data);
    *buffer = (Buffer){0};
}
