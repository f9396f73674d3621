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

static JSCFunctionType *next_method_of(JSClassID class_id)
{
    JSValue method = JS_GetProperty(context, context->class_proto[class_id], JS_ATOM_next);
    JS_FreeValue(context, method);  /* the prototype still holds it */
    return &JS_VALUE_GET_OBJ(method)->u.cfunc.c_function;
}

static void guard_iterators(void)
{
    next_method_of(JS_CLASS_ITERATOR_HELPER)->iterator_next = guarded_js_iterator_helper_next;
    next_method_of(JS_CLASS_ITERATOR_WRAP)->iterator_next = guarded_js_iterator_wrap_next;
}
