/* Where compiled code uses a global, for `toolweave check`. Comments, strings and shadowing locals are gone by now. */

/* Append the name of the member that the code at `pc` reads. Give the code after it, or NULL if it reads none. */
static const uint8_t *take_member(const uint8_t *pc, JSValueConst path, uint32_t index)
{
    bool is_field = pc[0] == OP_get_field || pc[0] == OP_get_field2;
    bool is_quoted = pc[0] == OP_push_atom_value && (pc[5] == OP_get_array_el || pc[5] == OP_get_array_el2);
    if (!is_field && !is_quoted)
        return NULL;
    JS_SetPropertyUint32(context, path, index, JS_AtomToString(context, get_u32(pc + 1)));
    return pc + 5 + is_quoted;
}

/* Append [line, ...members] for each use, in this function and those inside it. */
static void collect_uses(JSFunctionBytecode *code, JSAtom global, JSValueConst uses, uint32_t *count)
{
    const uint8_t *end = code->byte_code_buf + code->byte_code_len;
    Lines lines = lines_of(code);
    for (const uint8_t *pc = code->byte_code_buf; pc < end; pc += short_opcode_info(*pc).size) {
        if (*pc != OP_get_var || get_u32(pc + 1) != global)
            continue;
        JSValue use = JS_NewArray(context);
        JS_SetPropertyUint32(context, use, 0, js_int32(line_at(&lines, pc)));
        const uint8_t *next = pc + 5;
        for (uint32_t index = 1; next; index++)
            next = take_member(next, use, index);
        JS_SetPropertyUint32(context, uses, (*count)++, use);
    }
    for (int i = 0; i < code->cpool_count; i++) {
        if (JS_VALUE_GET_TAG(code->cpool[i]) == JS_TAG_FUNCTION_BYTECODE)
            collect_uses(JS_VALUE_GET_PTR(code->cpool[i]), global, uses, count);
    }
}

static JSValue uses_of_global(JSFunctionBytecode *code, JSValueConst name)
{
    uint32_t count = 0;
    JSAtom global = JS_ValueToAtom(context, name);
    JSValue uses = JS_NewArray(context);
    if (!JS_IsException(uses))
        collect_uses(code, global, uses, &count);
    JS_FreeAtom(context, global);
    return uses;
}
