/* The JSON encoder, for `JSON.stringify` and for the bridge. Functions that return false have thrown. */

typedef enum {
    STANDARD,       /* the language's rules, and BigInt */
    BRIDGE,         /* nothing is dropped in silence, and collections keep their contents */
    BRIDGE_FINITE,  /* NaN and Infinity are refused too */
} Rules;

typedef struct {
    Buffer out;
    Rules rules;
    const char *subject;            /* names the value in errors */
    JSValueConst replacer;          /* a function, or undefined */
    const JSAtom *listed_keys;      /* from an array given as the replacer, or NULL */
    uint32_t listed_count;
    const char *gap;
    size_t gap_length;
} Encoder;

/* Where a value stands. The chain of places finds cycles, and names the path in errors. */
typedef struct Place {
    const struct Place *outer;
    JSValueConst holder;
    JSObject *identity;             /* the holder before conversion */
    JSAtom key;
    int depth;
} Place;

/* The prelude's function that turns a Map, a Set, an Error or bytes into plain data. */
static JSValue to_portable;

static bool write_value(Encoder *encoder, const Place *place, JSValueConst value);

static void write_path(Buffer *path, const Place *place)
{
    char name[64];
    if (!place->outer)
        return;
    write_path(path, place->outer);
    bool is_index = __JS_AtomIsTaggedInt(place->key);
    if (path->length < 200) {
        buffer_print(path, is_index ? "[" : path->length ? "." : "");
        buffer_print(path, JS_AtomGetStr(context, name, sizeof name, place->key));
        buffer_print(path, is_index ? "]" : "");
    }
}

static no_inline bool refuse(Encoder *encoder, const Place *place, const char *fault)
{
    Buffer path = {0}, message = {0};
    write_path(&path, place);
    if (buffer_print(&message, "Cannot send ") && buffer_print(&message, encoder->subject) &&
        buffer_print(&message, path.length ? ": " : ": it") && buffer_append(&message, path.data, path.length) &&
        buffer_put(&message, ' ') && buffer_print(&message, fault) && buffer_put(&message, 0))
        JS_ThrowTypeError(context, "%s", (const char *)message.data);
    buffer_free(&path);
    buffer_free(&message);
    return false;
}

static bool write_verbatim(Encoder *encoder, JSValueConst value)
{
    size_t length;
    const char *text = JS_ToCStringLen(context, &length, value);
    bool written = text && buffer_append(&encoder->out, text, length);
    JS_FreeCString(context, text);
    return written;
}

static inline bool write_number(Encoder *encoder, const Place *place, double number)
{
    if (!isfinite(number)) {
        if (encoder->rules == BRIDGE_FINITE)
            return refuse(encoder, place, isnan(number) ? "is NaN" : number > 0 ? "is Infinity" : "is -Infinity");
        return buffer_print(&encoder->out, "null");
    }
    if (!buffer_reserve(&encoder->out, NUMBER_TEXT_SIZE))
        return false;
    /* Without an exponent, a large double would be read back as an exact integer. */
    int flags = encoder->rules != STANDARD && fabs(number) > MAX_SAFE_INTEGER ? JS_DTOA_EXP_ENABLED : 0;
    encoder->out.length += format_double((char *)encoder->out.data + encoder->out.length, number, flags);
    return true;
}

static inline bool write_line_break(Encoder *encoder, int depth)
{
    if (likely(!encoder->gap_length))
        return true;
    bool written = buffer_put(&encoder->out, '\n');
    while (written && depth--)
        written = buffer_append(&encoder->out, encoder->gap, encoder->gap_length);
    return written;
}

/* A script that patches a built-in prototype does not change what tools receive. */
static bool is_patched_builtin(JSValueConst method)
{
    static const JSClassID CLASSES[] = {JS_CLASS_OBJECT, JS_CLASS_ARRAY};
    for (int i = 0; i < countof(CLASSES); i++) {
        JSProperty *property;
        JSShapeProperty *found = find_own_property(&property, JS_VALUE_GET_OBJ(context->class_proto[CLASSES[i]]),
                                                   JS_ATOM_toJSON);
        if (found && !(found->flags & JS_PROP_TMASK) && js_same_value(context, property->u.value, method))
            return true;
    }
    return false;
}

/* Call `method` on `self` with the place's key, and `value` if there are two arguments. */
static JSValue call_with_key(JSValueConst method, JSValueConst self, const Place *place, int count, JSValueConst value)
{
    JSValue key = JS_AtomToString(context, place->key);
    JSValue result = JS_IsException(key) ? key : JS_Call(context, method, self, count, (JSValueConst[]){key, value});
    JS_FreeValue(context, key);
    return result;
}

static no_inline JSValue prepare_any(Encoder *encoder, const Place *place, JSValue value)
{
    if (JS_IsObject(value) || (JS_IsBigInt(value) && encoder->rules == STANDARD)) {
        JSValue method = JS_GetProperty(context, value, JS_ATOM_toJSON);
        if (JS_IsException(method))
            set_value(context, &value, JS_EXCEPTION);
        else if (JS_IsFunction(context, method) && (encoder->rules == STANDARD || !is_patched_builtin(method))) {
            bool is_date = JS_IsDate(value);
            set_value(context, &value, call_with_key(method, value, place, 1, JS_UNDEFINED));
            if (is_date && JS_IsNull(value) && encoder->rules == BRIDGE_FINITE)
                value = (refuse(encoder, place, "is an invalid Date"), JS_EXCEPTION);
        }
        JS_FreeValue(context, method);
    }
    if (unlikely(!JS_IsUndefined(encoder->replacer)) && !JS_IsException(value))
        set_value(context, &value, call_with_key(encoder->replacer, place->holder, place, 2, value));
    if (encoder->rules == STANDARD && (JS_IsSymbol(value) || (JS_IsObject(value) && JS_IsFunction(context, value))))
        set_value(context, &value, JS_UNDEFINED);
    return value;
}

/* Whether an object and its prototypes are all plain objects or arrays, and none has a `toJSON`. */
static ALWAYS_INLINE bool is_plain_data(JSObject *object)
{
    for (JSProperty *property; object; object = object->shape->proto) {
        bool is_plain = object->class_id == JS_CLASS_OBJECT || object->class_id == JS_CLASS_ARRAY;
        if (!is_plain || find_own_property(&property, object, JS_ATOM_toJSON))
            return false;
    }
    return true;
}

/* Apply `toJSON` and the replacer. Takes the value, and gives undefined for one that is left out. */
static ALWAYS_INLINE JSValue prepare(Encoder *encoder, const Place *place, JSValue value)
{
    bool is_ready = JS_IsObject(value) ? is_plain_data(JS_VALUE_GET_OBJ(value)) : !JS_IsBigInt(value) && !JS_IsSymbol(value);
    return is_ready && JS_IsUndefined(encoder->replacer) ? value : prepare_any(encoder, place, value);
}

static bool write_array(Encoder *encoder, Place *place)
{
    JSObject *array = JS_VALUE_GET_OBJ(place->holder);
    JSValueConst own_length = array->class_id == JS_CLASS_ARRAY ? array->prop[0].u.value : JS_UNDEFINED;
    int64_t length = JS_VALUE_GET_INT(own_length);
    if (JS_VALUE_GET_TAG(own_length) != JS_TAG_INT && js_get_length64(context, &length, place->holder))
        return false;
    if (!buffer_put(&encoder->out, '['))
        return false;
    for (int64_t i = 0; i < length; i++) {
        place->key = __JS_AtomFromUInt32(i);
        JSValue item;
        if (i > UINT32_MAX || !get_item(context, array, i, &item))
            item = JS_GetPropertyInt64(context, place->holder, i);
        item = prepare(encoder, place, item);
        bool written = !JS_IsException(item) && (!i || buffer_put(&encoder->out, ',')) &&
                       write_line_break(encoder, place->depth) &&
                       write_value(encoder, place, JS_IsUndefined(item) ? JS_NULL : item);
        JS_FreeValue(context, item);
        if (!written)
            return false;
    }
    return (!length || write_line_break(encoder, place->depth - 1)) && buffer_put(&encoder->out, ']');
}

static no_inline bool write_index(Buffer *out, uint32_t index)
{
    char quoted[16];
    return buffer_append(out, quoted, snprintf(quoted, sizeof quoted, "\"%u\"", index));
}

static ALWAYS_INLINE bool write_key(Encoder *encoder, JSAtom key)
{
    bool written = __JS_AtomIsTaggedInt(key)
        ? write_index(&encoder->out, __JS_AtomToUInt32(key))
        : write_string(&encoder->out, runtime->atom_array[key], encoder->rules != STANDARD);
    return written && buffer_put(&encoder->out, ':') && (!encoder->gap_length || buffer_put(&encoder->out, ' '));
}

/* Takes the value. `start` is the output's length just after the opening brace. */
static ALWAYS_INLINE bool write_member(Encoder *encoder, Place *place, uint32_t start, JSAtom key, JSValue value)
{
    place->key = key;
    value = prepare(encoder, place, value);
    bool written = JS_IsUndefined(value) ||
                   (!JS_IsException(value) && (encoder->out.length == start || buffer_put(&encoder->out, ',')) &&
                    write_line_break(encoder, place->depth) && write_key(encoder, key) &&
                    write_value(encoder, place, value));
    JS_FreeValue(context, value);
    return written;
}

/* Whether the shape lists just the keys to write, in order, and stays unchanged while it is held. */
static inline bool has_plain_shape(JSObject *object)
{
    if (object->class_id != JS_CLASS_OBJECT || !object->shape->is_hashed)
        return false;
    JSShapeProperty *property = get_shape_prop(object->shape);
    for (int left = object->shape->prop_count; left--; property++) {
        if ((property->flags & (JS_PROP_TMASK | JS_PROP_ENUMERABLE)) != JS_PROP_ENUMERABLE ||
            __JS_AtomIsTaggedInt(property->atom))
            return false;
        JSString *name = runtime->atom_array[property->atom];
        if (name->atom_type != JS_ATOM_TYPE_STRING || (name->len == 10 && is_decimal(string_get(name, 0))))
            return false;
    }
    return true;
}

static bool write_object(Encoder *encoder, Place *place)
{
    JSValueConst holder = place->holder;
    JSObject *object = JS_VALUE_GET_OBJ(holder);
    bool written = buffer_put(&encoder->out, '{');
    uint32_t start = encoder->out.length;
    if (encoder->listed_keys) {
        for (uint32_t i = 0; written && i < encoder->listed_count; i++) {
            JSAtom key = encoder->listed_keys[i];
            written = write_member(encoder, place, start, key, JS_GetProperty(context, holder, key));
        }
    } else if (has_plain_shape(object)) {
        JSShape *shape = js_dup_shape(object->shape);
        for (int i = 0; written && i < shape->prop_count; i++) {
            JSAtom key = get_shape_prop(shape)[i].atom;
            /* A `toJSON` further in may have changed this object. */
            JSValue value = object->shape == shape ? js_dup(object->prop[i].u.value)
                                                   : JS_GetProperty(context, holder, key);
            written = write_member(encoder, place, start, key, value);
        }
        js_free_shape(runtime, shape);
    } else {
        JSPropertyEnum *names;
        uint32_t count;
        if (JS_GetOwnPropertyNames(context, &names, &count, holder, JS_GPN_STRING_MASK | JS_GPN_ENUM_ONLY))
            return false;
        for (uint32_t i = 0; written && i < count; i++)
            written = write_member(encoder, place, start, names[i].atom, JS_GetProperty(context, holder, names[i].atom));
        JS_FreePropertyEnum(context, names, count);
    }
    return written && (encoder->out.length == start || write_line_break(encoder, place->depth - 1)) &&
           buffer_put(&encoder->out, '}');
}

static bool write_container(Encoder *encoder, const Place *outer, JSValueConst container, JSObject *identity)
{
    for (const Place *place = outer; place; place = place->outer) {
        if (place->identity != identity)
            continue;
        if (encoder->rules != STANDARD)
            return refuse(encoder, outer, "is a circular reference");
        JS_ThrowTypeError(context, "circular reference");
        return false;
    }
    if (encoder->rules != STANDARD && outer->depth == MAX_BRIDGE_DEPTH)
        return refuse(encoder, &(Place){0}, TOO_DEEP);
    if (js_check_stack_overflow(runtime, 0)) {
        JS_ThrowStackOverflow(context);
        return false;
    }
    Place place = {.outer = outer, .holder = container, .identity = identity, .depth = outer->depth + 1};
    int is_array = js_is_array(context, container);
    return is_array >= 0 && (is_array ? write_array(encoder, &place) : write_object(encoder, &place));
}

/* Write an object that is neither plain nor an array. */
static no_inline bool write_instance(Encoder *encoder, const Place *place, JSValueConst value)
{
    JSObject *object = JS_VALUE_GET_OBJ(value);
    JSValue plain;
    switch (object->class_id) {
    case JS_CLASS_STRING: plain = JS_ToString(context, value); break;
    case JS_CLASS_NUMBER: plain = JS_ToNumber(context, value); break;
    case JS_CLASS_BOOLEAN: case JS_CLASS_BIG_INT: plain = js_dup(object->u.object_data); break;
    case JS_CLASS_RAWJSON: return write_verbatim(encoder, object->prop[0].u.value);
    default:
        plain = encoder->rules == STANDARD ? js_dup(value) : JS_Call(context, to_portable, JS_UNDEFINED, 1, &value);
    }
    if (JS_IsException(plain))
        return false;
    bool written;
    if (JS_IsSymbol(plain)) {
        /* The prelude refuses a value by giving a symbol that describes it. */
        char fault[128];
        written = refuse(encoder, place, JS_AtomGetStr(context, fault, sizeof fault, js_symbol_to_atom(context, plain)));
    } else {
        written = JS_IsObject(plain) ? write_container(encoder, place, plain, object)
                                     : write_value(encoder, place, plain);
    }
    JS_FreeValue(context, plain);
    return written;
}

static bool write_value(Encoder *encoder, const Place *place, JSValueConst value)
{
    switch (JS_VALUE_GET_NORM_TAG(value)) {
    case JS_TAG_STRING:
        return write_string(&encoder->out, JS_VALUE_GET_STRING(value), encoder->rules != STANDARD);
    case JS_TAG_STRING_ROPE: {
        JSValue flat = js_linearize_string_rope(context, value);
        bool written = !JS_IsException(flat) && write_value(encoder, place, flat);
        JS_FreeValue(context, flat);
        return written;
    }
    case JS_TAG_INT:
        if (!buffer_reserve(&encoder->out, NUMBER_TEXT_SIZE))
            return false;
        encoder->out.length += i32toa((char *)encoder->out.data + encoder->out.length, JS_VALUE_GET_INT(value));
        return true;
    case JS_TAG_FLOAT64: return write_number(encoder, place, JS_VALUE_GET_FLOAT64(value));
    case JS_TAG_BOOL:
        return JS_VALUE_GET_BOOL(value) ? buffer_print(&encoder->out, "true") : buffer_print(&encoder->out, "false");
    case JS_TAG_SHORT_BIG_INT: case JS_TAG_BIG_INT: return write_verbatim(encoder, value);
    case JS_TAG_SYMBOL: return refuse(encoder, place, "is a symbol");
    case JS_TAG_OBJECT: {
        JSObject *object = JS_VALUE_GET_OBJ(value);
        if (object->class_id == JS_CLASS_OBJECT || object->class_id == JS_CLASS_ARRAY)
            return write_container(encoder, place, value, object);
        return write_instance(encoder, place, value);
    }
    default: return buffer_print(&encoder->out, "null");
    }
}

/* Append a value to `encoder->out`; undefined appends nothing. A replacer sees `holder` as its first `this`. */
static bool json_encode(Encoder *encoder, JSValueConst holder, JSValueConst value)
{
    Place root = {.holder = holder, .key = JS_ATOM_empty_string};
    JSValue prepared = prepare(encoder, &root, js_dup(value));
    bool written = JS_IsUndefined(prepared) || (!JS_IsException(prepared) && write_value(encoder, &root, prepared));
    JS_FreeValue(context, prepared);
    return written;
}

/* Encode for the host. On success the caller owns `json`. */
static bool bridge_encode(Buffer *json, JSValueConst value, Rules rules, const char *subject)
{
    Encoder encoder = {.rules = rules, .subject = subject, .replacer = JS_UNDEFINED};
    bool written = json_encode(&encoder, JS_UNDEFINED, value);
    if (!written)
        buffer_free(&encoder.out);
    *json = encoder.out;
    return written;
}
