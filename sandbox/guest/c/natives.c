/* The module "native", which only the prelude can import. */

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

/* callsOf(function, global, spreadsArePlain): likewise. */
NATIVE(native_calls_of) { return calls_of_global(JS_GetFunctionBytecode(argv[0]), argv[1], JS_ToBool(ctx, argv[2])); }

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

/* register(start, conclude, toPortable, toError, membersOf) */
NATIVE(native_register)
{
    start = js_dup(argv[0]);
    conclude = js_dup(argv[1]);
    to_portable = js_dup(argv[2]);
    to_error = js_dup(argv[3]);
    members_of = js_dup(argv[4]);
    return JS_UNDEFINED;
}

static const JSCFunctionListEntry NATIVES[] = {
    JS_CFUNC_DEF("attach", 1, native_attach),
    JS_CFUNC_DEF("callsOf", 3, native_calls_of),
    JS_CFUNC_DEF("className", 1, native_class_name),
    JS_CFUNC_DEF("compile", 1, native_compile),
    JS_CFUNC_DEF("csvRecord", 4, native_csv_record),
    JS_CFUNC_DEF("csvRows", 9, native_csv_rows),
    JS_CFUNC_DEF("data", 1, native_data),
    JS_CFUNC_DEF("digest", 2, native_digest),
    JS_CFUNC_DEF("emit", 3, native_emit),
    JS_CFUNC_DEF("encode", 3, native_encode),
    JS_CFUNC_DEF("encodeBytes", 2, native_encode_bytes),
    JS_CFUNC_DEF("exit", 0, native_exit),
    JS_CFUNC_DEF("fetchJson", 1, native_fetch_json),
    JS_CFUNC_DEF("fillRandom", 1, native_fill_random),
    JS_CFUNC_DEF("fromUtf8", 2, native_from_utf8),
    JS_CFUNC_DEF("launch", 1, native_launch),
    JS_CFUNC_DEF("loadModule", 3, native_load_module),
    JS_CFUNC_DEF("lookUp", 1, native_look_up),
    JS_CFUNC_DEF("parse", 2, native_parse),
    JS_CFUNC_DEF("parseBytes", 1, native_parse_bytes),
    JS_CFUNC_DEF("register", 5, native_register),
    JS_CFUNC_DEF("request", 4, native_request),
    JS_CFUNC_DEF("stringify", 4, native_stringify),
    JS_CFUNC_DEF("toUtf8", 1, native_to_utf8),
    JS_CFUNC_DEF("usesOf", 2, native_uses_of),
};
