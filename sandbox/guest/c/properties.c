/* Adding a member to an ordinary object or an item to an array, and reading an item. QuickJS reaches these usual cases
 * through several general functions, and each call costs far more in wasm that counts fuel than in native code. */

/* A longer shape belongs to a dictionary, which would have to copy a kept one for each new key. */
#define MAX_KEPT_MEMBERS 8

/* QuickJS extends a shape in place when one object has it, so each `{a, b, c}` would make the shapes of `{a}` and
 * `{a, b}` anew. Those that turn up twice are kept here. */
static struct {
    uint32_t last_hash;
    JSShape *shape;
} kept_shapes[256];

static inline void keep_if_common(JSShape *shape)
{
    bool is_plain = shape->proto == JS_VALUE_GET_OBJ(context->class_proto[JS_CLASS_OBJECT]) ||
                    shape->proto == JS_VALUE_GET_OBJ(context->function_proto);
    if (!is_plain || !shape->is_hashed || shape->prop_count > MAX_KEPT_MEMBERS)
        return;
    uint32_t slot = shape->hash >> 24;
    if (kept_shapes[slot].last_hash == shape->hash) {
        js_free_shape_null(runtime, kept_shapes[slot].shape);
        kept_shapes[slot].shape = js_dup_shape(shape);
    }
    kept_shapes[slot].last_hash = shape->hash;
}

/* Takes the value. */
int JS_DefinePropertyValue(JSContext *ctx, JSValueConst object, JSAtom key, JSValue value, int flags)
{
    JSObject *p = JS_VALUE_GET_OBJ(object);
    JSProperty *property;
    /* While the context is set up there is no prototype to compare with. */
    if (!context || !JS_IsObject(object) || p->is_exotic || !p->extensible || (flags & ~(JS_PROP_C_W_E | JS_PROP_THROW)) ||
        find_own_property(&property, p, key))
        return stock_define_value(ctx, object, key, value, flags);
    if (!(property = add_property(ctx, p, key, flags & JS_PROP_C_W_E))) {
        JS_FreeValue(ctx, value);
        return -1;
    }
    property->u.value = value;
    if (JS_REF_COUNT(p->shape) == 1)
        keep_if_common(p->shape);
    return true;
}

/* Takes the key and the value. */
static int define_at(JSContext *ctx, JSValueConst object, JSValue key, JSValue value, int flags)
{
    JSObject *p = JS_VALUE_GET_OBJ(object);
    bool is_next = JS_IsObject(object) && p->class_id == JS_CLASS_ARRAY && p->fast_array && p->extensible &&
                   JS_VALUE_GET_TAG(key) == JS_TAG_INT && JS_VALUE_GET_INT(key) == p->u.array.count;
    if (is_next && (flags & ~JS_PROP_THROW) == JS_PROP_C_W_E)
        return add_fast_array_element(ctx, p, value, flags);
    return stock_define_at(ctx, object, key, value, flags);
}

static ALWAYS_INLINE bool get_item(JSContext *ctx, JSObject *p, uint32_t index, JSValue *item)
{
    if (p->class_id != JS_CLASS_ARRAY)
        return p->fast_array && stock_get_item(ctx, p, index, item);
    if (index >= p->u.array.count)
        return false;
    *item = js_dup(p->u.array.u.values[index]);
    return true;
}
