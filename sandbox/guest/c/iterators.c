/* QuickJS calls a built-in iterator's `next` without checking the stack, so a long chain of them would overrun it. */

#define GUARDED(next) \
    static JSValue guarded_##next(JSContext *ctx, JSValueConst self, int argc, JSValueConst *argv, int *done, int magic) \
    { \
        *done = false; \
        return js_check_stack_overflow(runtime, 0) ? JS_ThrowStackOverflow(ctx) \
                                                   : next(ctx, self, argc, argv, done, magic); \
    }

GUARDED(js_iterator_helper_next)
GUARDED(js_iterator_wrap_next)

/* Give the place where a built-in method keeps its C function. */
static JSCFunctionType *method_of(JSClassID class_id, const char *name)
{
    JSValue method = JS_GetPropertyStr(context, context->class_proto[class_id], name);
    JS_FreeValue(context, method);  /* the prototype still holds it */
    return &JS_VALUE_GET_OBJ(method)->u.cfunc.c_function;
}

static void guard_iterators(void)
{
    method_of(JS_CLASS_ITERATOR_HELPER, "next")->iterator_next = guarded_js_iterator_helper_next;
    method_of(JS_CLASS_ITERATOR_WRAP, "next")->iterator_next = guarded_js_iterator_wrap_next;
}
