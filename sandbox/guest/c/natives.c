/* The module "native", which only the prelude can import. */

/* Without these caps, output would grow until the deadline. */
#define MAX_OUTPUT_CHARACTERS (16u << 20)
#define MAX_OUTPUT_ITEMS 100000

/* JSON that the host sent ahead. It is decoded only if the script asks for it. */
static Buffer data_slots[8];

/* The prelude's function that takes the source, and the promise of the script that it launched. */
static JSValue start, script_promise;
static bool launched;

/* data(slot) */
NATIVE(native_data)
{
    Buffer *slot = &data_slots[JS_VALUE_GET_INT(argv[0]) % countof(data_slots)];
    return slot->length ? json_decode((const char *)slot->data, slot->length - 1, INT_MAX) : JS_UNDEFINED;
}

/* emit(item, characters) */
NATIVE(native_emit)
{
    static uint64_t characters, items;
    Buffer line;
    if (characters + JS_VALUE_GET_INT(argv[1]) > MAX_OUTPUT_CHARACTERS || items == MAX_OUTPUT_ITEMS)
        halt(OVER_OUTPUT);
    if (!bridge_encode(&line, argv[0], BRIDGE, "the output"))
        return JS_EXCEPTION;
    bool written = buffer_put(&line, '\n') && buffer_append(&mailbox.output, line.data, line.length);
    buffer_free(&line);
    if (!written)
        return JS_EXCEPTION;
    characters += JS_VALUE_GET_INT(argv[1]);
    items++;
    return JS_UNDEFINED;
}

/* compile(source): [its function, how it ends]. Nothing runs. */
NATIVE(native_compile)
{
    const char *ending;
    JSValue code = compile_script(argv[0], &ending);
    JSValue function = JS_IsException(code) ? code : js_closure(ctx, code, NULL, NULL);
    if (JS_IsException(function))
        return function;
    return JS_NewArrayFrom(ctx, 2, (JSValue[]){function, JS_NewString(ctx, ending)});
}

/* usesOf(function, global): the function is one that `compile` gave. */
NATIVE(native_uses_of) { return uses_of_global(JS_GetFunctionBytecode(argv[0]), argv[1]); }

/* launch(promise): the script ends when this promise settles. */
NATIVE(native_launch)
{
    script_promise = js_dup(argv[0]);
    launched = true;
    return JS_UNDEFINED;
}

NATIVE(native_exit) { halt(end_by_returning(JS_UNDEFINED)); }

/* className(object): its built-in class, which no script can disguise. */
NATIVE(native_class_name)
{
    return JS_AtomToString(ctx, runtime->class_array[JS_GetClassID(argv[0])].class_name);
}

/* register(start, conclude, toPortable, toError) */
NATIVE(native_register)
{
    start = js_dup(argv[0]);
    conclude = js_dup(argv[1]);
    to_portable = js_dup(argv[2]);
    to_error = js_dup(argv[3]);
    return JS_UNDEFINED;
}

static const JSCFunctionListEntry NATIVES[] = {
    JS_CFUNC_DEF("className", 1, native_class_name),
    JS_CFUNC_DEF("compile", 1, native_compile),
    JS_CFUNC_DEF("data", 1, native_data),
    JS_CFUNC_DEF("emit", 2, native_emit),
    JS_CFUNC_DEF("encode", 3, native_encode),
    JS_CFUNC_DEF("exit", 0, native_exit),
    JS_CFUNC_DEF("fillRandom", 1, native_fill_random),
    JS_CFUNC_DEF("fromUtf8", 2, native_from_utf8),
    JS_CFUNC_DEF("launch", 1, native_launch),
    JS_CFUNC_DEF("parse", 2, native_parse),
    JS_CFUNC_DEF("register", 4, native_register),
    JS_CFUNC_DEF("request", 3, native_request),
    JS_CFUNC_DEF("stringify", 4, native_stringify),
    JS_CFUNC_DEF("toUtf8", 1, native_to_utf8),
    JS_CFUNC_DEF("usesOf", 2, native_uses_of),
};
