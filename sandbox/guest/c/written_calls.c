/* The calls of a global's members with their arguments as they are written, for `toolweave check`.
 *
 * One pass follows the stack through each function's bytecode. Whatever an instruction gives counts as computed,
 * unless that instruction builds a literal or reads a member of the global. */

/* An operand that is not computed. The others take no room, so forgetting many costs no more than pushing them did. */
typedef struct {
    Operand operand;
    int depth;
    uint32_t since;     /* the offset of the instruction that pushed it */
} Known;

/* What the jumps ahead to one instruction say of the stack there. */
typedef struct {
    bool is_target;
    int depth;
    uint32_t first_jump;
} Label;

typedef struct {
    JSFunctionBytecode *code;
    Lines lines;
    Label *labels;      /* by offset */
    Buffer known;
    int depth;          /* only differences count, so it may be negative */
    uint32_t at;
} Walk;

typedef struct {
    JSAtom global;
    bool spreads_are_plain;     /* no spread or computed key can give an object a `toJSON` */
    bool is_assigned;           /* the script may replace the global */
    JSValue calls;
    uint32_t count;
} CallSearch;

static Known *last_known(Walk *walk)
{
    return walk->known.length ? (Known *)(walk->known.data + walk->known.length) - 1 : NULL;
}

static Operand take_known(Walk *walk)
{
    Operand operand = last_known(walk)->operand;
    walk->known.length -= sizeof(Known);
    return operand;
}

static void push_operand(Walk *walk, Operand operand)
{
    Known known = {operand, walk->depth++, walk->at};
    if (operand.kind != OPERAND_COMPUTED && !buffer_append(&walk->known, &known, sizeof known))
        forget(operand);
}

static Operand pop_operand(Walk *walk)
{
    walk->depth--;
    return last_known(walk) && last_known(walk)->depth == walk->depth ? take_known(walk) : COMPUTED;
}

static void drop_operands(Walk *walk, int count)
{
    walk->depth -= count;
    while (last_known(walk) && last_known(walk)->depth >= walk->depth)
        forget(take_known(walk));
}

static void forget_since(Walk *walk, uint32_t offset)
{
    while (last_known(walk) && last_known(walk)->since >= offset)
        forget(take_known(walk));
}

/* Add a member to the object or array on top. It keeps its age, since every path through a literal does the same. */
static void define_on_top(Walk *walk, JSAtom key, Operand member, bool is_computed)
{
    Known *top = last_known(walk);
    if (!top || top->depth != walk->depth - 1) {
        forget(member);
        return;
    }
    top->operand = is_computed ? opened(top->operand) : with_member(top->operand, key, member);
}

/* Takes the operands. */
static Operand member_of(Operand holder, Operand name)
{
    int64_t length;
    if (holder.kind != OPERAND_MEMBER || name.kind != OPERAND_SCALAR || !JS_IsString(name.value) ||
        js_get_length64(context, &length, holder.value)) {
        forget(name);
        return forget(holder);
    }
    return JS_SetPropertyInt64(context, holder.value, length, name.value) < 0 ? forget(holder) : holder;
}

static Operand global_at(Walk *walk, const uint8_t *pc)
{
    return new_operand(OPERAND_MEMBER, JS_NewArrayFrom(context, 1, (JSValue[]){js_int32(line_at(&walk->lines, pc))}));
}

/* Note [[line, ...names], sketch] if a member of the global is called. It reads only its first argument. */
static void follow_call(Walk *walk, CallSearch *search, int count, bool has_this)
{
    drop_operands(walk, max_int(count - 1, 0));
    Operand argument = count ? pop_operand(walk) : scalar(JS_NULL), callee = pop_operand(walk);
    if (callee.kind == OPERAND_MEMBER) {
        JSValue sketch = sketch_of(argument);
        JSValue call = JS_IsException(sketch) ? sketch : JS_NewArrayFrom(context, 2, (JSValue[]){callee.value, sketch});
        if (!JS_IsException(call))
            JS_SetPropertyUint32(context, search->calls, search->count++, call);
    } else {
        forget(argument);
        forget(callee);
    }
    drop_operands(walk, has_this);
    push_operand(walk, COMPUTED);
}

static Operand array_of_operands(Walk *walk, int count)
{
    Operand array = new_operand(OPERAND_ARRAY, JS_NewArray(context));
    while (count--)
        array = with_member(array, __JS_AtomFromUInt32(count), pop_operand(walk));
    return array;
}

/* Give the literal that an instruction pushes and takes nothing for, if it is such a one. */
static Operand literal_at(const JSFunctionBytecode *code, const uint8_t *pc)
{
    switch (*pc) {
    case OP_push_minus1 ... OP_push_7: return scalar(js_int32(*pc - OP_push_0));
    case OP_push_i8: return scalar(js_int32(get_i8(pc + 1)));
    case OP_push_i16: return scalar(js_int32(get_i16(pc + 1)));
    case OP_push_i32: return scalar(js_int32(get_i32(pc + 1)));
    case OP_push_bigint_i32: return scalar(JS_NewBigInt64(context, get_i32(pc + 1)));
    case OP_push_const8: return scalar(js_dup(code->cpool[pc[1]]));
    case OP_push_const: return scalar(js_dup(code->cpool[get_u32(pc + 1)]));
    case OP_push_atom_value: return scalar(JS_AtomToString(context, get_u32(pc + 1)));
    case OP_push_empty_string: return scalar(JS_AtomToString(context, JS_ATOM_empty_string));
    case OP_push_false: case OP_push_true: return scalar(js_bool(*pc == OP_push_true));
    case OP_null: return scalar(JS_NULL);
    case OP_undefined: return scalar(JS_UNDEFINED);
    case OP_get_var: return get_u32(pc + 1) == JS_ATOM_undefined ? scalar(JS_UNDEFINED) : COMPUTED;
    case OP_object: return new_operand(OPERAND_OBJECT, JS_NewObject(context));
    default: return COMPUTED;
    }
}

/* Follow an instruction that builds a literal, reads a member or calls. Give false for any other. */
static bool follow_known(Walk *walk, CallSearch *search, const uint8_t *pc)
{
    Operand result, name;
    switch (*pc) {
    case OP_call0 ... OP_call3:
        follow_call(walk, search, *pc - OP_call0, false);
        return true;
    case OP_call: case OP_tail_call: case OP_call_method: case OP_tail_call_method:
        follow_call(walk, search, get_u16(pc + 1), *pc == OP_call_method || *pc == OP_tail_call_method);
        return true;
    case OP_define_field:
        define_on_top(walk, get_u32(pc + 1), pop_operand(walk), false);
        return true;
    case OP_copy_data_properties: case OP_define_array_el:
        if (!search->spreads_are_plain)
            return false;
        drop_operands(walk, 2);
        define_on_top(walk, JS_ATOM_NULL, COMPUTED, true);
        walk->depth += short_opcode_info(*pc).n_push - 1;
        return true;
    case OP_get_field: case OP_get_field2: case OP_get_array_el: case OP_get_array_el2:
        name = *pc == OP_get_field || *pc == OP_get_field2 ? scalar(JS_AtomToString(context, get_u32(pc + 1)))
                                                           : pop_operand(walk);
        result = member_of(pop_operand(walk), name);
        walk->depth += short_opcode_info(*pc).n_push - 1;
        break;
    case OP_array_from:
        result = array_of_operands(walk, get_u16(pc + 1));
        break;
    case OP_neg:
        result = negated(pop_operand(walk));
        break;
    default:
        result = *pc == OP_get_var && get_u32(pc + 1) == search->global ? global_at(walk, pc)
                                                                        : literal_at(walk->code, pc);
        if (result.kind == OPERAND_COMPUTED)
            return false;
    }
    push_operand(walk, result);
    return true;
}

static void follow_other(Walk *walk, CallSearch *search, const uint8_t *pc)
{
    const JSOpCode *info = &short_opcode_info(*pc);
    bool has_count = info->fmt == OP_FMT_npop || info->fmt == OP_FMT_npop_u16;
    drop_operands(walk, info->n_pop + (has_count ? get_u16(pc + 1) : 0));
    walk->depth += info->n_push;
    /* It takes a number of operands that the code does not tell. */
    if (*pc == OP_nip_catch)
        forget_since(walk, 0);
    if (*pc == OP_put_var || *pc == OP_make_var_ref || *pc == OP_put_field)
        search->is_assigned |= get_u32(pc + 1) == search->global;
}

/* Note the stack for the place that an instruction may jump ahead to. A jump back leads to the head of a loop or of a
 * destructuring pattern, where no literal is under way that the jump would change. */
static void note_jump(Walk *walk, const uint8_t *pc)
{
    const uint8_t *target;
    switch (short_opcode_info(*pc).fmt) {
    case OP_FMT_label8: target = pc + 1 + get_i8(pc + 1); break;
    case OP_FMT_label16: target = pc + 1 + get_i16(pc + 1); break;
    case OP_FMT_label: target = pc + 1 + get_i32(pc + 1); break;
    case OP_FMT_atom_label_u8: target = pc + 5 + get_i32(pc + 5); break;
    default: return;
    }
    Label *label = &walk->labels[target - walk->code->byte_code_buf];
    if (!label->is_target)
        *label = (Label){true, walk->depth, walk->at};
    /* `with`, `catch` and `finally` arrive with other operands than they leave here. */
    if (short_opcode_info(*pc).fmt == OP_FMT_atom_label_u8 || *pc == OP_catch || *pc == OP_gosub)
        label->first_jump = 0;
}

static bool goes_on(int opcode)
{
    switch (opcode) {
    case OP_goto: case OP_goto8: case OP_goto16: case OP_tail_call: case OP_tail_call_method: case OP_ret:
    case OP_return: case OP_return_undef: case OP_return_async: case OP_throw: case OP_throw_error:
        return false;
    default:
        return true;
    }
}

/* Keep only the operands that are the same on every way to this instruction. */
static void join_paths(Walk *walk, bool is_reached_from_above)
{
    Label label = walk->labels[walk->at];
    if (label.is_target) {
        forget_since(walk, label.first_jump);
        drop_operands(walk, walk->depth - label.depth);
    } else if (!is_reached_from_above) {
        forget_since(walk, 0);
    }
}

static bool collect_calls(JSFunctionBytecode *code, CallSearch *search)
{
    Walk walk = {code, lines_of(code), js_mallocz(context, (code->byte_code_len + 1) * sizeof(Label))};
    if (!walk.labels)
        return false;
    for (bool is_reached = true; walk.at < code->byte_code_len;) {
        const uint8_t *pc = code->byte_code_buf + walk.at;
        join_paths(&walk, is_reached);
        if (!follow_known(&walk, search, pc))
            follow_other(&walk, search, pc);
        note_jump(&walk, pc);
        is_reached = goes_on(*pc);
        walk.at += short_opcode_info(*pc).size;
    }
    forget_since(&walk, 0);
    buffer_free(&walk.known);
    js_free(context, walk.labels);
    for (int i = 0; i < code->cpool_count; i++) {
        bool is_function = JS_VALUE_GET_TAG(code->cpool[i]) == JS_TAG_FUNCTION_BYTECODE;
        if (is_function && !collect_calls(JS_VALUE_GET_PTR(code->cpool[i]), search))
            return false;
    }
    return true;
}

/* There are none if the script may put something else in the global's place. */
static JSValue calls_of_global(JSFunctionBytecode *code, JSValueConst name, bool spreads_are_plain)
{
    uint32_t failures = heap.failures;
    CallSearch search = {JS_ValueToAtom(context, name), spreads_are_plain, .calls = JS_NewArray(context)};
    if (JS_IsException(search.calls) || !collect_calls(code, &search) || heap.failures != failures)
        set_value(context, &search.calls, JS_ThrowOutOfMemory(context));
    else if (search.is_assigned)
        set_value(context, &search.calls, JS_NewArray(context));
    JS_FreeAtom(context, search.global);
    return search.calls;
}
