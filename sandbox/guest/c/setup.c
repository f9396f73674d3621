/* Runs once, at build time. The memory that it leaves is the snapshot from which every VM starts. */

/* Half the stack in linear memory. The rest is for what QuickJS does between checks. */
#define SCRIPT_STACK (1u << 20)

static size_t usable_size(const void *memory) { return malloc_usable_size((void *)memory); }

static int export_natives(JSContext *ctx, JSModuleDef *module)
{
    return JS_SetModuleExportList(ctx, module, NATIVES, countof(NATIVES));
}

static void drop_source(JSFunctionBytecode *code)
{
    js_free(context, code->source);
    code->source = NULL;
    code->source_len = 0;
    for (int i = 0; i < code->cpool_count; i++)
        if (JS_VALUE_GET_TAG(code->cpool[i]) == JS_TAG_FUNCTION_BYTECODE)
            drop_source(JS_VALUE_GET_PTR(code->cpool[i]));
}

/* Each function would keep a copy of its text, in every VM's memory. */
static JSValue without_source(JSValue module)
{
    if (!JS_IsException(module))
        drop_source(JS_VALUE_GET_PTR(((JSModuleDef *)JS_VALUE_GET_PTR(module))->func_obj));
    return module;
}

/* The inbox holds the prelude's files, each as a name and a source that end in a zero byte. */
static JSValue compile_prelude_file(const char *wanted)
{
    const char *name = (const char *)mailbox.inbox.data, *end = name + mailbox.inbox.length;
    while (name < end) {
        const char *source = name + strlen(name) + 1;
        if (!strcmp(name, wanted))
            return without_source(
                JS_Eval(context, source, strlen(source), name, JS_EVAL_TYPE_MODULE | JS_EVAL_FLAG_COMPILE_ONLY));
        name = source + strlen(source) + 1;
    }
    return JS_ThrowReferenceError(context, "the prelude has no %s", wanted);
}

static JSModuleDef *load_prelude_file(JSContext *ctx, const char *name, void *opaque)
{
    JSValue module = compile_prelude_file(name);
    return JS_IsException(module) ? NULL : JS_VALUE_GET_PTR(module);
}

static void create_context(void)
{
    JSMallocFunctions allocator = def_malloc_funcs;
    allocator.js_malloc_usable_size = usable_size;
    runtime = JS_NewRuntime2(&allocator, NULL);
    JS_SetMaxStackSize(runtime, SCRIPT_STACK);
    context = JS_NewContextRaw(runtime);
    /* All but WeakRef and FinalizationRegistry, which would let a script observe the collector. */
    JS_AddIntrinsicBaseObjects(context);
    JS_AddIntrinsicDate(context);
    JS_AddIntrinsicEval(context);
    JS_AddIntrinsicRegExp(context);
    JS_AddIntrinsicJSON(context);
    JS_AddIntrinsicProxy(context);
    JS_AddIntrinsicMapSet(context);
    JS_AddIntrinsicTypedArrays(context);
    JS_AddIntrinsicPromise(context);
    JS_AddIntrinsicAToB(context);
    JS_AddPerformance(context);
    guard_iterators();
    replace_text_methods();
    script_name = JS_NewAtom(context, SCRIPT_NAME);
}

/* Leave room for small objects. Where the prelude happened to fill an arena, every script would make a new one, and
 * might free and make it again and again. A block that is never freed keeps each spare arena. */
static void leave_room_in_arenas(void)
{
    for (int size = 0; arena_block_sizes[size] <= 256; size++) {
        int spare = 0;
        struct list_head *link;
        list_for_each(link, &runtime->arena_state.free_arena_list[size]) {
            JSArena *arena = list_entry(link, JSArena, free_link);
            spare += arena->n_blocks - arena->n_used_blocks;
        }
        if (spare * arena_block_sizes[size] < JS_ARENA_SIZE / 4 && arena_new(runtime, size))
            js_arena_malloc(runtime, arena_block_sizes[size] - sizeof(JSMallocBlockHeader));
    }
}

EXPORT("open_inbox") void open_inbox(void) { reset_inbox(); }

/* Give the end of the memory in use. If the prelude failed, `report` says why. */
EXPORT("setup") void *setup(void)
{
    create_context();
    JS_AddModuleExportList(context, JS_NewCModule(context, "native", export_natives), NATIVES, countof(NATIVES));
    JS_SetModuleLoaderFunc(runtime, NULL, load_prelude_file, NULL);
    JSValue main = compile_prelude_file("prelude/main.js");
    JSValue loaded = JS_IsException(main) ? main : JS_EvalFunction(context, main);
    if (JS_IsException(loaded) || JS_PromiseState(context, loaded) != JS_PROMISE_FULFILLED) {
        JSValue error = JS_IsException(loaded) ? JS_GetException(context) : JS_PromiseResult(context, loaded);
        buffer_print(&mailbox.report, JS_ToCString(context, error));
        buffer_print(&mailbox.report, JS_ToCString(context, JS_GetProperty(context, error, JS_ATOM_stack)));
    }
    JS_SetModuleLoaderFunc(runtime, name_import, load_import, NULL);
    JS_SetHostPromiseRejectionTracker(runtime, track_rejection, NULL);
    JS_RunGC(runtime);
    leave_room_in_arenas();
    memset(mailbox.inbox.data, 0, mailbox.inbox.length);
    reset_inbox();
    return heap.top;
}
