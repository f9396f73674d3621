/* A tree of the key sequences that the decoder has seen.
 *
 * Records in a list mostly repeat their keys. Each node guesses the next key, and keeps the shape of an object
 * that ends there, so the usual record is built with no hashing and no property insertion. */

#define MAX_KEY_NODES 4096
#define MAX_CACHED_KEY 31
#define MAX_CACHED_MEMBERS 128

typedef struct KeyNode {
    uint8_t text[MAX_CACHED_KEY + 1];   /* the key and its closing quote */
    uint8_t length, depth;
    JSAtom atom;
    JSShape *shape;
    /* The guesses are of the next key, and of the first key of an object in this one's value. */
    struct KeyNode *parent, *guess, *inner_guess, *same_hash;
} KeyNode;

static struct {
    uint32_t count;
    KeyNode root;
    KeyNode *by_hash[512];
    KeyNode nodes[MAX_KEY_NODES];
} keys;

/* A key that the decoder met twice in one object. Only the later value is kept. */
static JSAtom repeated_key;

/* Takes the value. */
static bool define_member(JSValueConst object, JSAtom key, JSValue value)
{
    int count = JS_VALUE_GET_OBJ(object)->shape->prop_count;
    if (JS_DefinePropertyValue(context, object, key, value, JS_PROP_C_W_E) < 0)
        return false;
    if (JS_VALUE_GET_OBJ(object)->shape->prop_count == count && repeated_key == JS_ATOM_NULL)
        repeated_key = JS_DupAtom(context, key);
    return true;
}

static inline bool key_matches(const KeyNode *node, const uint8_t *text)
{
    uint32_t low = wasm_i8x16_bitmask(wasm_i8x16_eq(wasm_v128_load(node->text), wasm_v128_load(text)));
    uint32_t high = wasm_i8x16_bitmask(wasm_i8x16_eq(wasm_v128_load(node->text + 16), wasm_v128_load(text + 16)));
    return !(~(low | high << 16) << (MAX_CACHED_KEY - node->length));
}

static no_inline KeyNode *find_key(KeyNode *parent, const uint8_t *text)
{
    uint32_t length = skip_plain(text) - text;
    if (text[length] != '"' || length > MAX_CACHED_KEY || parent->depth == MAX_CACHED_MEMBERS)
        return NULL;
    KeyNode **bucket = &keys.by_hash[hash_string8(text, length, (uintptr_t)parent >> 2) % countof(keys.by_hash)];
    for (KeyNode *node = *bucket; node; node = node->same_hash)
        if (node->parent == parent && key_matches(node, text))
            return node;
    if (keys.count == MAX_KEY_NODES)
        return NULL;
    JSAtom atom = JS_NewAtomLen(context, (const char *)text, length);
    if (atom == JS_ATOM_NULL)
        return NULL;
    KeyNode *node = &keys.nodes[keys.count++];
    *node = (KeyNode){.length = length, .depth = parent->depth + 1, .atom = atom, .parent = parent, .same_hash = *bucket};
    memcpy(node->text, text, length + 1);
    return *bucket = node;
}

/* Step to the key that starts at `text`. Give NULL for one that is not kept: long, escaped or one too many. */
static inline KeyNode *next_key(KeyNode *parent, KeyNode **guess, const uint8_t *text)
{
    return *guess && key_matches(*guess, text) ? *guess : (*guess = find_key(parent, text));
}

static no_inline JSValue build_object_by_keys(KeyNode *last, JSValue *values)
{
    JSAtom atoms[MAX_CACHED_MEMBERS];
    for (KeyNode *node = last; node->depth; node = node->parent)
        atoms[node->depth - 1] = node->atom;
    JSValue object = JS_NewObject(context);
    for (int i = 0; i < last->depth; i++) {
        if (JS_IsException(object))
            JS_FreeValue(context, values[i]);
        else if (!define_member(object, atoms[i], values[i]))
            set_value(context, &object, JS_EXCEPTION);
    }
    if (JS_IsException(object))
        return object;
    JSShape *shape = JS_VALUE_GET_OBJ(object)->shape;
    /* A repeated key leaves fewer properties than values. */
    if (shape->is_hashed && shape->prop_count == last->depth)
        last->shape = js_dup_shape(shape);
    return object;
}

/* Make the object whose keys lead to `last`. Takes the values. */
static inline JSValue build_object(KeyNode *last, JSValue *values)
{
    _Static_assert(sizeof(JSProperty) == sizeof(JSValue), "values are passed as properties");
    if (!last->shape)
        return build_object_by_keys(last, values);
    return JS_NewObjectFromShape(context, js_dup_shape(last->shape), JS_CLASS_OBJECT, (JSProperty *)values);
}

/* Call between documents. One with many distinct keys must not slow those that follow. */
static void forget_keys_if_full(void)
{
    if (keys.count < MAX_KEY_NODES)
        return;
    for (KeyNode *node = keys.nodes; node < keys.nodes + keys.count; node++) {
        JS_FreeAtom(context, node->atom);
        js_free_shape_null(runtime, node->shape);
    }
    keys.count = 0;
    keys.root.inner_guess = NULL;
    memset(keys.by_hash, 0, sizeof keys.by_hash);
}
