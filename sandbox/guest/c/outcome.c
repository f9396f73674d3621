/* How a script ends. */

/* Lets the prelude describe an ending when the script has used all its memory. */
#define ENDING_RESERVE (4u << 20)

/* The prelude's function that builds the report. */
static JSValue conclude;

/* The first few rejected promises that have no handler. */
static struct {
    JSValue promises[16];
    int count;
} unhandled;

static void track_rejection(JSContext *ctx, JSValueConst promise, JSValueConst reason, bool is_handled, void *opaque)
{
    if (!is_handled) {
        if (unhandled.count < countof(unhandled.promises))
            unhandled.promises[unhandled.count++] = js_dup(promise);
        return;
    }
    for (int i = 0; i < unhandled.count; i++) {
        if (JS_VALUE_GET_PTR(unhandled.promises[i]) == JS_VALUE_GET_PTR(promise)) {
            JS_FreeValue(ctx, unhandled.promises[i]);
            memmove(&unhandled.promises[i], &unhandled.promises[i + 1], (--unhandled.count - i) * sizeof(JSValue));
            return;
        }
    }
}

/* End from inside the script. A trap unwinds past every `catch` and `finally`. */
static _Noreturn void halt(State state)
{
    mailbox.state = state;
    __builtin_trap();
}

/* The VM is about to be discarded, so from here on values are not freed. */
static State write_report(State state, JSValueConst error)
{
    JSValue reasons[countof(unhandled.promises)];
    for (int i = 0; i < unhandled.count; i++)
        reasons[i] = JS_PromiseResult(context, unhandled.promises[i]);
    heap.limit += ENDING_RESERVE;
    JSValueConst arguments[] = {js_bool(state == THREW), error, JS_NewArrayFrom(context, unhandled.count, reasons)};
    JSValue report = JS_IsException(arguments[2]) ? JS_EXCEPTION
                   : JS_Call(context, conclude, JS_UNDEFINED, countof(arguments), arguments);
    if (!JS_IsException(report) && bridge_encode(&mailbox.report, report, BRIDGE, "the report"))
        return state;
    return heap.failures ? OVER_MEMORY : THREW;
}

static bool is_out_of_memory(JSValueConst error)
{
    /* QuickJS throws null when even its error does not fit. */
    if (!heap.failures || !JS_IsError(error))
        return heap.failures && (JS_IsNull(error) || JS_IsUninitialized(error));
    JSObject *internal_error = JS_VALUE_GET_OBJ(context->native_error_proto[JS_INTERNAL_ERROR]);
    return JS_VALUE_GET_OBJ(error)->shape->proto == internal_error;
}

static State end_by_throwing(JSValueConst error)
{
    if (is_out_of_memory(error))
        return OVER_MEMORY;
    return write_report(THREW, JS_IsUninitialized(error) ? JS_UNDEFINED : error);
}

static State end_by_returning(JSValueConst value)
{
    if (!bridge_encode(&mailbox.value, value, BRIDGE, "the returned value"))
        return end_by_throwing(JS_GetException(context));
    return write_report(RETURNED, JS_UNDEFINED);
}
