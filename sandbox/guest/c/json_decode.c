/* The JSON decoder. It runs no script code, so it is never entered twice at once.
 *
 * Each reader gives a value, JS_EXCEPTION, or JS_UNINITIALIZED for malformed text. */

/* Deeper values would overflow the stack of whatever walks them on the other side of the bridge. */
#define MAX_BRIDGE_DEPTH 200
#define TOO_DEEP "is nested more than 200 levels deep"

typedef struct {
    const uint8_t *at;
    Buffer members;     /* the values of every open container */
    int depth_left;
    KeyNode *within;    /* the innermost kept key whose value is being read, or the root */
} Decoder;

static JSValue read_value(Decoder *decoder);

static inline bool read_failed(JSValueConst value) { return JS_IsException(value) || JS_IsUninitialized(value); }

static ALWAYS_INLINE uint8_t peek(Decoder *decoder)
{
    uint8_t byte;
    while (unlikely((byte = *decoder->at) <= ' ') && (byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t'))
        decoder->at++;
    return byte;
}

static ALWAYS_INLINE bool accept(Decoder *decoder, uint8_t byte)
{
    return peek(decoder) == byte && decoder->at++;
}

/* Read a value and keep it among the members. Give JS_UNDEFINED if that worked. */
static ALWAYS_INLINE JSValue read_member(Decoder *decoder)
{
    JSValue value = read_value(decoder);
    if (read_failed(value))
        return value;
    if (likely(buffer_append(&decoder->members, &value, sizeof value)))
        return JS_UNDEFINED;
    JS_FreeValue(context, value);
    return JS_EXCEPTION;
}

static inline JSValue *take_members(Decoder *decoder, uint32_t count)
{
    decoder->members.length -= count * sizeof(JSValue);
    return (JSValue *)(decoder->members.data + decoder->members.length);
}

static inline JSValue read_array(Decoder *decoder)
{
    uint32_t count = 0;
    if (!accept(decoder, ']')) {
        do {
            JSValue failure = read_member(decoder);
            if (!JS_IsUndefined(failure))
                return failure;
            count++;
        } while (accept(decoder, ','));
        if (!accept(decoder, ']'))
            return JS_UNINITIALIZED;
    }
    return JS_NewArrayFrom(context, count, take_members(decoder, count));
}

/* Add members one by one, starting inside a key that the tree does not keep. Takes the object. */
static no_inline JSValue read_other_members(Decoder *decoder, JSValue object)
{
    JSValue item;
    if (JS_IsException(object))
        return object;
    for (;;) {
        if (read_failed(item = read_string(&decoder->at)))
            break;
        JSAtom key = JS_NewAtomStr(context, JS_VALUE_GET_STRING(item));
        item = key == JS_ATOM_NULL ? JS_ThrowOutOfMemory(context)
             : accept(decoder, ':') ? read_value(decoder) : JS_UNINITIALIZED;
        if (!read_failed(item))
            item = define_member(object, key, item) ? JS_UNDEFINED : JS_EXCEPTION;
        JS_FreeAtom(context, key);
        if (read_failed(item))
            break;
        if (accept(decoder, '}'))
            return object;
        item = JS_UNINITIALIZED;
        if (!accept(decoder, ',') || !accept(decoder, '"'))
            break;
    }
    JS_FreeValue(context, object);
    return item;
}

static inline JSValue read_object(Decoder *decoder)
{
    KeyNode *last = &keys.root, *within = decoder->within, **guess = &within->inner_guess;
    if (!accept(decoder, '}')) {
        do {
            if (!accept(decoder, '"'))
                return JS_UNINITIALIZED;
            KeyNode *key = next_key(last, guess, decoder->at);
            if (!key)
                return read_other_members(decoder, build_object(last, take_members(decoder, last->depth)));
            decoder->at += key->length + 1;
            decoder->within = key;
            JSValue failure = accept(decoder, ':') ? read_member(decoder) : JS_UNINITIALIZED;
            decoder->within = within;
            if (!JS_IsUndefined(failure))
                return failure;
            last = key;
            guess = &key->guess;
        } while (accept(decoder, ','));
        if (!accept(decoder, '}'))
            return JS_UNINITIALIZED;
    }
    return build_object(last, take_members(decoder, last->depth));
}

static inline JSValue read_word(Decoder *decoder, const char *word, JSValue value)
{
    if (memcmp(decoder->at, word, strlen(word)))
        return JS_UNINITIALIZED;
    decoder->at += strlen(word);
    return value;
}

static JSValue read_value(Decoder *decoder)
{
    uint8_t first = peek(decoder);
    if (first == '"') {
        decoder->at++;
        return read_string(&decoder->at);
    }
    if (first == '{' || first == '[') {
        if (!decoder->depth_left)
            return JS_ThrowRangeError(context, "The result " TOO_DEEP);
        /* Nested arrays use only the wasm stack, which QuickJS's guard cannot see. */
        if (js_check_stack_overflow(runtime, 0) || decoder->depth_left == INT_MAX - 50000)
            return JS_ThrowStackOverflow(context);
        decoder->at++;
        decoder->depth_left--;
        JSValue container = first == '{' ? read_object(decoder) : read_array(decoder);
        decoder->depth_left++;
        return container;
    }
    return first == 't' ? read_word(decoder, "true", JS_TRUE)
         : first == 'f' ? read_word(decoder, "false", JS_FALSE)
         : first == 'n' ? read_word(decoder, "null", JS_NULL)
         : read_number(&decoder->at);
}

typedef struct {
    size_t threshold, used;
} CollectorPause;

/* Decoding makes no cycles, so the collector would walk the new objects for nothing. */
static CollectorPause pause_collector(void)
{
    js_trigger_gc(runtime, 0);
    CollectorPause pause = {runtime->malloc_gc_threshold, runtime->malloc_state.malloc_size};
    runtime->malloc_gc_threshold = SIZE_MAX;
    return pause;
}

static void resume_collector(CollectorPause pause)
{
    runtime->malloc_gc_threshold = pause.threshold + (runtime->malloc_state.malloc_size - pause.used);
    schedule_collector();
}

/* Decode UTF-8 text that a zero byte follows. */
static JSValue json_decode(const char *text, uint32_t length, int max_depth)
{
    Decoder decoder = {.at = (const uint8_t *)text, .depth_left = max_depth, .within = &keys.root};
    forget_keys_if_full();
    CollectorPause pause = pause_collector();
    JSValue value = read_value(&decoder);
    resume_collector(pause);

    if (!read_failed(value) && (peek(&decoder) || decoder.at != (const uint8_t *)text + length))
        set_value(context, &value, JS_UNINITIALIZED);
    while (decoder.members.length)
        JS_FreeValue(context, *take_members(&decoder, 1));
    buffer_free(&decoder.members);
    if (!JS_IsUninitialized(value))
        return value;
    /* QuickJS words the error, with its position. */
    value = JS_ParseJSON(context, text, length, "<input>");
    if (JS_IsException(value))
        return value;
    JS_FreeValue(context, value);
    return JS_ThrowSyntaxError(context, "invalid JSON at position %d", (int)(decoder.at - (const uint8_t *)text));
}
