/* Modules that the host grants. The prelude decides what a name means, and this compiles it and serves `import()`. */

/* Put before the name that a script imports, so that it can never be one of the prelude's own modules. */
#define IMPORT_PREFIX "import:"

/* The prelude's function that gives the members which `import()` of a name has, or throws. */
static JSValue members_of;

static JSValue compile_as_commonjs(const Buffer *source, const char *name)
{
    Buffer wrapped = {0};
    bool has_hashbang = source->data[0] == '#' && source->data[1] == '!';
    bool is_whole = buffer_print(&wrapped, "(function (exports, require, module) {") &&
                    buffer_print(&wrapped, has_hashbang ? "//" : "") &&
                    buffer_append(&wrapped, source->data, source->length) && buffer_append(&wrapped, "\n})", 4);
    JSValue function = is_whole ? JS_Eval(context, (char *)wrapped.data, wrapped.length - 1, name, 0) : JS_EXCEPTION;
    buffer_free(&wrapped);
    return function;
}

/* Give its namespace. */
static JSValue evaluate_as_es(const Buffer *source, const char *name)
{
    int flags = JS_EVAL_TYPE_MODULE | JS_EVAL_FLAG_COMPILE_ONLY;
    JSValue module = JS_Eval(context, (char *)source->data, source->length, name, flags);
    if (JS_IsException(module))
        return module;
    JSModuleDef *definition = JS_VALUE_GET_PTR(module);
    JSValue promise = JS_EvalFunction(context, module);
    if (JS_IsException(promise))
        return promise;
    JSPromiseStateEnum state = JS_PromiseState(context, promise);
    JSValue outcome = state == JS_PROMISE_FULFILLED ? JS_GetModuleNamespace(context, definition)
                    : state == JS_PROMISE_REJECTED ? JS_Throw(context, JS_PromiseResult(context, promise))
                    : JS_ThrowSyntaxError(context, "it awaits at its top level, which a granted module may not");
    track_rejection(context, promise, JS_UNDEFINED, true, NULL);
    JS_FreeValue(context, promise);
    return outcome;
}

/* loadModule(blob, file, isEs): an ES module's namespace, or else the function that a CommonJS module is the body of. */
NATIVE(native_load_module)
{
    Buffer source;
    const char *file = JS_ToCString(ctx, argv[1]);
    JSValue loaded = JS_EXCEPTION;
    if (file && fetch_blob(argv[0], &source)) {
        loaded = JS_ToBool(ctx, argv[2]) ? evaluate_as_es(&source, file) : compile_as_commonjs(&source, file);
        js_free(ctx, source.data);
    }
    JS_FreeCString(ctx, file);
    return loaded;
}

static char *name_import(JSContext *ctx, const char *base, const char *name, void *opaque)
{
    char *prefixed = js_malloc(ctx, sizeof IMPORT_PREFIX + strlen(name));
    return prefixed ? strcat(strcpy(prefixed, IMPORT_PREFIX), name) : NULL;
}

/* Declare each of the members as an export of the module, or else give the exports their values. */
static int export_members(JSModuleDef *module, JSValueConst members, bool is_declaring)
{
    JSPropertyEnum *keys;
    uint32_t count;
    if (JS_GetOwnPropertyNames(context, &keys, &count, members, JS_GPN_STRING_MASK))
        return -1;
    int failed = 0;
    for (uint32_t i = 0; i < count && !failed; i++) {
        const char *key = JS_AtomToCString(context, keys[i].atom);
        failed = !key ? -1
               : is_declaring ? JS_AddModuleExport(context, module, key)
               : JS_SetModuleExport(context, module, key, JS_GetProperty(context, members, keys[i].atom));
        JS_FreeCString(context, key);
    }
    JS_FreePropertyEnum(context, keys, count);
    return failed;
}

static int initialize_import(JSContext *ctx, JSModuleDef *module)
{
    return export_members(module, module->private_value, false);
}

/* Whether the module is ES or not, `import()` gets one that only holds its members. */
static JSModuleDef *load_import(JSContext *ctx, const char *prefixed, void *opaque)
{
    JSValue name = JS_NewString(ctx, prefixed + strlen(IMPORT_PREFIX));
    JSValue members = JS_IsException(name) ? name : JS_Call(ctx, members_of, JS_UNDEFINED, 1, vc(&name));
    JS_FreeValue(ctx, name);
    JSModuleDef *module = JS_IsException(members) ? NULL : JS_NewCModule(ctx, prefixed, initialize_import);
    if (!module) {
        JS_FreeValue(ctx, members);
        return NULL;
    }
    JS_SetModulePrivateValue(ctx, module, members);
    return export_members(module, members, true) ? NULL : module;
}
