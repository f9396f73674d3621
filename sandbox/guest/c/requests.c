/* Requests to the host, and the promises that wait for their answers. */

#define SCRIPT_NAME "codemode.js"
/* One argument or result. Without a cap, a single value could fill the host's memory. */
#define MAX_VALUE_BYTES (64u << 20)
#define MAX_NAME_BYTES 1500

typedef struct {
    JSValue promise;    /* undefined once answered */
    int line, column;   /* where the script made the request */
    bool is_foreign;    /* another program writes the answer's JSON */
} Waiter;

static struct {
    Buffer waiters;     /* by id, from `first_id` on */
    uint32_t first_id, open;
    uint64_t bytes;
} requests;

static JSAtom script_name;

/* The prelude's function that turns a rejection into the script's error. */
static JSValue to_error;

static void locate_caller(Waiter *waiter)
{
    for (JSStackFrame *frame = runtime->current_stack_frame; frame; frame = frame->prev_frame) {
        JSFunctionBytecode *code = JS_GetFunctionBytecode(frame->cur_func);
        if (code && code->filename == script_name && frame->cur_pc) {
            waiter->line = find_line_num(context, code, frame->cur_pc - code->byte_code_buf - 1, &waiter->column);
            return;
        }
    }
}

static bool post_request(const char *name, size_t name_length, const Buffer *json, const Waiter *waiter)
{
    if (name_length > MAX_NAME_BYTES) {
        JS_ThrowRangeError(context, "No tool has so long a name");
        return false;
    }
    if (json->length > MAX_VALUE_BYTES) {
        JS_ThrowRangeError(context, "The arguments take %u bytes, and one call may take 64 MiB", json->length);
        return false;
    }
    if (requests.open >= settings.open_requests)
        halt(OVER_REQUESTS);
    if (requests.bytes + json->length > settings.transfer)
        halt(OVER_TRANSFER);
    Frame frame = {FRAME_REQUEST, requests.first_id + requests.waiters.length / sizeof *waiter,
                   sizeof waiter->line + name_length + 1 + json->length};
    if (!buffer_reserve(&mailbox.requests, sizeof frame + frame.length) ||
        !buffer_append(&requests.waiters, waiter, sizeof *waiter))
        return false;
    /* The length moves last, since fuel can run out at any point and the worker then reads what is there. */
    uint8_t *end = mailbox.requests.data + mailbox.requests.length;
    memcpy(end, &frame, sizeof frame);
    memcpy(end += sizeof frame, &waiter->line, sizeof waiter->line);
    memcpy(end += sizeof waiter->line, name, name_length + 1);
    memcpy(end + name_length + 1, json->data, json->length);
    mailbox.requests.length += sizeof frame + frame.length;
    requests.open++;
    requests.bytes += json->length;
    return true;
}

/* Make a promise without the two functions that settle it, which would cost as much as the rest of a request. */
static JSValue new_promise(void)
{
    JSValue promise = JS_NewObjectClass(context, JS_CLASS_PROMISE);
    JSPromiseData *data = JS_IsException(promise) ? NULL : js_mallocz(context, sizeof *data);
    if (!data) {
        JS_FreeValue(context, promise);
        return JS_EXCEPTION;
    }
    data->promise_state = JS_PROMISE_PENDING;
    data->promise_result = JS_UNDEFINED;
    init_list_head(&data->promise_reactions[0]);
    init_list_head(&data->promise_reactions[1]);
    JS_SetOpaqueInternal(promise, data);
    return promise;
}

/* Takes the value, and the waiter's promise. */
static void settle(Waiter *waiter, bool rejected, JSValue value)
{
    JSValue functions[2];
    /* A script may have given every object a `then`. */
    bool may_be_thenable = !rejected && JS_IsObject(value) && JS_HasProperty(context, value, JS_ATOM_then);
    if (may_be_thenable && !js_create_resolving_functions(context, functions, waiter->promise)) {
        JS_FreeValue(context, JS_Call(context, functions[0], JS_UNDEFINED, 1, vc(&value)));
        JS_FreeValue(context, functions[0]);
        JS_FreeValue(context, functions[1]);
    } else {
        fulfill_or_reject_promise(context, waiter->promise, value, rejected);
    }
    JS_FreeValue(context, value);
    JS_FreeValue(context, waiter->promise);
}

/* request(name, value, subject, isForeign): a promise of the host's answer. */
NATIVE(native_request)
{
    JSValue promise = new_promise();
    if (JS_IsException(promise))
        return promise;
    Waiter waiter = {.promise = js_dup(promise), .is_foreign = JS_ToBool(ctx, argv[3])};
    locate_caller(&waiter);
    size_t name_length;
    const char *name = JS_ToCStringLen(ctx, &name_length, argv[0]), *subject = JS_ToCString(ctx, argv[2]);
    Buffer json = {0};
    uint32_t failures = heap.failures;
    bool posted = name && subject && bridge_encode(&json, argv[1], BRIDGE_FINITE, subject) &&
                  post_request(name, name_length, &json, &waiter);
    buffer_free(&json);
    JS_FreeCString(ctx, name);
    JS_FreeCString(ctx, subject);
    if (!posted) {
        JSValue error = JS_GetException(ctx);
        settle(&waiter, true, js_dup(error));
        /* Thrown as well, or a loop that never awaits would not notice that its memory is gone. */
        if (heap.failures != failures)
            set_value(ctx, &promise, JS_Throw(ctx, js_dup(error)));
        JS_FreeValue(ctx, error);
    }
    return promise;
}

/* Python's keys 1 and "1" are the same in JSON, and one value would be lost. Where another program wrote a key
 * twice, the later value counts, as in any parser. */
static JSValue decode_answer(const char *json, uint32_t length, bool is_foreign)
{
    JS_FreeAtom(context, repeated_key);
    repeated_key = JS_ATOM_NULL;
    JSValue value = json_decode(json, length, MAX_BRIDGE_DEPTH);
    if (JS_IsException(value) || repeated_key == JS_ATOM_NULL || is_foreign)
        return value;
    JS_FreeValue(context, value);
    return JS_ThrowTypeErrorAtom(context, "The result has two keys that both read \"%s\" as text", repeated_key);
}

/* Settle the request that the frame answers. Its payload is followed by a zero byte. */
static void receive_answer(const Frame *frame, const char *payload)
{
    uint32_t index = frame->id - requests.first_id, count = requests.waiters.length / sizeof(Waiter);
    Waiter *stored = (Waiter *)requests.waiters.data + index;
    if (index >= count || JS_IsUndefined(stored->promise))
        return;
    Waiter waiter = *stored;
    stored->promise = JS_UNDEFINED;
    if (!--requests.open) {
        requests.first_id += count;
        requests.waiters.length = 0;
    }
    JSValue value = decode_answer(payload, frame->length, waiter.is_foreign);
    bool rejected = frame->kind == EVENT_REJECTION;
    if (rejected && !JS_IsException(value)) {
        JSValueConst arguments[] = {value, js_int32(waiter.line), js_int32(waiter.column)};
        set_value(context, &value, JS_Call(context, to_error, JS_UNDEFINED, countof(arguments), arguments));
    }
    if (JS_IsException(value)) {
        value = JS_GetException(context);
        rejected = true;
        buffer_append(&mailbox.requests, &(Frame){FRAME_UNREADABLE, frame->id}, sizeof(Frame));
    }
    settle(&waiter, rejected, value);
}
