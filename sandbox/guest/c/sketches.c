/* Sketches: what a script's text tells of a value, for `toolweave check`.
 *
 * A scalar stands for itself, and an array holds sketches. An object is {members, open}, where `open` says that it may
 * have more members. A computed value is {}. Each function takes the operands that it is given. */

/* A sketch of an object takes two levels, and all must cross the bridge. */
#define MAX_SKETCH_HEIGHT 64

typedef enum {
    OPERAND_COMPUTED,
    OPERAND_SCALAR,
    OPERAND_ARRAY,
    OPERAND_OBJECT,
    OPERAND_MEMBER,     /* of the global that is followed; its value is [line, ...names] */
} OperandKind;

/* A value on the interpreter's stack. */
typedef struct {
    OperandKind kind;
    JSValue value;      /* for an object, its members */
    bool is_open;
    int height;         /* the levels of containers in it */
} Operand;

static const Operand COMPUTED = {OPERAND_COMPUTED};

static Operand forget(Operand operand)
{
    if (operand.kind != OPERAND_COMPUTED)
        JS_FreeValue(context, operand.value);
    return COMPUTED;
}

static Operand new_operand(OperandKind kind, JSValue value)
{
    return JS_IsException(value) ? COMPUTED : (Operand){kind, value};
}

/* Takes the value. The constants of a function also hold templates, and numbers that cannot be sent. */
static Operand scalar(JSValue value)
{
    bool is_infinite = JS_TAG_IS_FLOAT64(JS_VALUE_GET_TAG(value)) && !isfinite(JS_VALUE_GET_FLOAT64(value));
    Operand operand = new_operand(OPERAND_SCALAR, value);
    return JS_IsObject(value) || is_infinite ? forget(operand) : operand;
}

static Operand negated(Operand operand)
{
    if (operand.kind != OPERAND_SCALAR || !(JS_IsNumber(operand.value) || JS_IsBigInt(operand.value)))
        return forget(operand);
    return js_unary_arith_slow(context, &operand.value + 1, OP_neg) ? COMPUTED : operand;
}

static JSValue sketch_of(Operand operand)
{
    if (operand.kind == OPERAND_SCALAR || operand.kind == OPERAND_ARRAY)
        return operand.value;
    JSValue sketch = JS_NewObject(context);
    if (operand.kind == OPERAND_OBJECT && !JS_IsException(sketch)) {
        JS_SetPropertyStr(context, sketch, "members", operand.value);
        JS_SetPropertyStr(context, sketch, "open", js_bool(operand.is_open));
    } else {
        forget(operand);
    }
    return sketch;
}

/* Define a member or an item. One that is undefined stays so, and the encoder treats it as it does in a real call. */
static Operand with_member(Operand holder, JSAtom key, Operand member)
{
    if ((holder.kind != OPERAND_ARRAY && holder.kind != OPERAND_OBJECT) || key == JS_ATOM_toJSON) {
        forget(member);
        return forget(holder);
    }
    if (member.height == MAX_SKETCH_HEIGHT)
        member = forget(member);
    holder.height = max_int(holder.height, member.height + 1);
    JSValue sketch = sketch_of(member);
    if (JS_IsException(sketch) || JS_DefinePropertyValue(context, holder.value, key, sketch, JS_PROP_C_W_E) < 0)
        return forget(holder);
    return holder;
}

/* Give an object after a spread or a computed key, which may replace any member before it. */
static Operand opened(Operand holder)
{
    bool is_object = holder.kind == OPERAND_OBJECT;
    forget(holder);
    Operand operand = is_object ? new_operand(OPERAND_OBJECT, JS_NewObject(context)) : COMPUTED;
    operand.is_open = true;
    return operand;
}
