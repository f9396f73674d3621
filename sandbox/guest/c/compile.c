/* Compiles a script as the body of an async function, and notes on the way how it ends.
 *
 * This drives QuickJS's parser a statement at a time. So a script is parsed once, its lines and columns are its own,
 * and there is no wrapper for it to close. */

typedef struct {
    JSParseState parser;
    JSFunctionDef *body;
    int statements;             /* but for empty ones and "use strict" */
    int last_value;             /* a hidden variable */
    bool ends_on_expression, ends_on_function;
    int exported_value;         /* a hidden variable, or -1 */
    JSAtom exported_name, declared_name;
} Script;

static bool holds_opcode(JSFunctionDef *function, int opcode, JSAtom atom)
{
    const uint8_t *pc = function->byte_code.buf, *end = pc + function->byte_code.size;
    for (; pc < end; pc += opcode_info[*pc].size)
        if (*pc == opcode && (atom == JS_ATOM_NULL || get_u32(pc + 1) == atom))
            return true;
    return false;
}

/* Whether the script may use this function anywhere outside the function itself. */
static bool mentions(JSFunctionDef *function, JSAtom name)
{
    struct list_head *link;
    list_for_each(link, &function->child_list) {
        JSFunctionDef *child = list_entry(link, JSFunctionDef, link);
        if (child->func_name != name && find_arg(context, child, name) < 0 && mentions(child, name))
            return true;
    }
    return function->has_eval_call || holds_opcode(function, OP_scope_get_var, name);
}

static bool is_only_a_function(JSFunctionDef *function, size_t from)
{
    const uint8_t *pc = function->byte_code.buf + from, *end = function->byte_code.buf + function->byte_code.size;
    int closures = 0;
    for (; pc < end; pc += opcode_info[*pc].size) {
        closures += *pc == OP_fclosure;
        if (*pc != OP_fclosure && *pc != OP_source_loc && *pc != OP_set_name && *pc != OP_put_loc)
            return false;
    }
    return closures == 1;
}

static bool at_function(JSParseState *s)
{
    return s->token.val == TOK_FUNCTION ||
           (token_is_pseudo_keyword(s, JS_ATOM_async) && peek_token(s, true) == TOK_FUNCTION);
}

/* Look ahead for the name of the function that starts here. It stays JS_ATOM_NULL if there is none. */
static int peek_function_name(JSParseState *s, JSAtom *name)
{
    JSParsePos start;
    js_parse_get_pos(s, &start);
    if ((s->token.val != TOK_FUNCTION && next_token(s)) || next_token(s) || (s->token.val == '*' && next_token(s)))
        return -1;
    *name = s->token.val == '(' ? JS_ATOM_NULL
          : s->token.val == TOK_IDENT ? JS_DupAtom(context, s->token.u.ident.atom) : JS_ATOM_empty_string;
    return js_parse_seek_token(s, &start);
}

static int compile_value_into(JSParseState *s, int variable)
{
    emit_source_loc(s);
    if (js_parse_expr(s))
        return -1;
    emit_op(s, OP_put_loc);
    emit_u16(s, variable);
    return js_parse_expect_semi(s);
}

/* `export { a, b as default }` */
static int compile_export_list(Script *script)
{
    JSParseState *s = &script->parser;
    JSAtom name = JS_ATOM_NULL;
    while (s->token.val != '}' && s->token.val != TOK_EOF) {
        if (s->token.val == TOK_DEFAULT)
            script->exported_name = name;
        else if (s->token.val == TOK_IDENT && !token_is_pseudo_keyword(s, JS_ATOM_as))
            name = JS_DupAtom(context, s->token.u.ident.atom);
        if (next_token(s))
            return -1;
    }
    return js_parse_expect(s, '}') || js_parse_expect_semi(s);
}

/* A declaration that follows is left for the next turn. */
static int compile_export(Script *script)
{
    JSParseState *s = &script->parser;
    if (next_token(s))
        return -1;
    if (s->token.val != TOK_DEFAULT)
        return s->token.val == '{' ? compile_export_list(script) : 0;
    if (script->exported_name || script->exported_value >= 0)
        return js_parse_error(s, "a script may have only one default export");
    if (next_token(s) || (at_function(s) && peek_function_name(s, &script->exported_name)))
        return -1;
    if (script->exported_name)
        return 0;
    size_t from = script->body->byte_code.size;
    if ((script->exported_value = add_var(context, script->body, JS_ATOM__default_)) < 0 ||
        compile_value_into(s, script->exported_value))
        return -1;
    /* `export default main` is no use of `main`, so take that code back. */
    DynBuf *code = &script->body->byte_code;
    size_t at = from;
    while (code->buf[at] == OP_source_loc)
        at += opcode_info[OP_source_loc].size;
    if (code->buf[at] == OP_scope_get_var && at + opcode_info[OP_scope_get_var].size == script->body->last_opcode_pos) {
        script->exported_name = get_u32(code->buf + at + 1);
        script->exported_value = script->body->last_opcode_pos = -1;
        code->size = from;
    }
    return 0;
}

static bool may_start_expression(JSParseState *s)
{
    switch (s->token.val) {
    case '{': case TOK_IF: case TOK_FOR: case TOK_WHILE: case TOK_DO: case TOK_SWITCH: case TOK_TRY: case TOK_WITH:
    case TOK_CONST: case TOK_VAR: case TOK_LET: case TOK_RETURN: case TOK_CLASS:
        return false;
    default:
        return !is_label(s);
    }
}

static int compile_statement(Script *script)
{
    JSParseState *s = &script->parser;
    JSFunctionDef *body = script->body;
    if (s->token.val == TOK_EXPORT)
        return compile_export(script);
    if (s->token.val == ';' || (s->token.val == TOK_STRING && body->is_strict_mode && !script->statements))
        return js_parse_source_element(s);
    script->statements++;
    /* QuickJS gives a destructuring pattern no place of its own. */
    emit_source_loc(s);
    size_t from = body->byte_code.size;
    if (at_function(s)) {
        if (peek_function_name(s, &script->declared_name))
            return -1;
        /* It is hoisted, so the expression before it is still the last. */
        if (script->declared_name)
            return js_parse_source_element(s);
        script->ends_on_expression = true;
        if (compile_value_into(s, script->last_value))
            return -1;
    } else {
        /* Not inside loops, where keeping each value would cost time. */
        bool is_candidate = may_start_expression(s);
        body->eval_ret_idx = is_candidate ? script->last_value : -1;
        if (js_parse_source_element(s))
            return -1;
        body->eval_ret_idx = -1;
        script->ends_on_expression = is_candidate && body->byte_code.size > from && get_prev_opcode(body) == OP_put_loc &&
                                     get_u16(body->byte_code.buf + body->last_opcode_pos + 1) == script->last_value;
    }
    script->ends_on_function = script->ends_on_expression && is_only_a_function(body, from);
    return 0;
}

/* Return what the script ends on, and give the prelude's word for what to do with it. */
static const char *compile_ending(Script *script)
{
    JSParseState *s = &script->parser;
    bool returns = holds_opcode(script->body, OP_return_async, JS_ATOM_NULL);
    JSAtom entry = script->exported_name ? script->exported_name
                 : script->statements == 1 && script->exported_value < 0 ? script->declared_name : JS_ATOM_NULL;
    const char *ending = "call";
    if (!returns && entry && !mentions(script->body, entry)) {
        emit_op(s, OP_scope_get_var);
        emit_atom(s, entry);
        emit_u16(s, script->body->scope_level);
    } else if (!returns && (script->exported_value >= 0 || script->ends_on_expression)) {
        emit_op(s, OP_get_loc);
        emit_u16(s, script->exported_value >= 0 ? script->exported_value : script->last_value);
        ending = script->exported_value >= 0 || script->ends_on_function ? "call" : "expression";
    } else {
        emit_op(s, OP_undefined);
        ending = "return";
    }
    emit_return(s, true);
    return ending;
}

static const char *compile_body(Script *script)
{
    JSParseState *s = &script->parser;
    JSFunctionDef *body = script->body;
    BlockEnv disposal = {0};
    if (next_token(s) || js_parse_directives(s) || (script->last_value = add_var(context, body, JS_ATOM__ret_)) < 0)
        return NULL;
    while (s->token.val != TOK_EOF) {
        if (compile_statement(script))
            return NULL;
        if (body->scopes[body->body_scope].has_using && !disposal.has_using) {
            push_break_entry(body, &disposal, JS_ATOM_NULL, -1, -1, 1);
            disposal.has_using = true;
            disposal.using_scope_level = body->body_scope;
        }
    }
    const char *ending = compile_ending(script);
    if (disposal.has_using) {
        /* `using` declarations are disposed of on a throw too. */
        pop_break_entry(body);
        emit_label(s, body->scopes[body->body_scope].using_label_catch);
        emit_op(s, OP_dispose_scope);
        emit_u16(s, body->body_scope);
        emit_op(s, OP_throw);
        emit_label(s, body->scopes[body->body_scope].using_label_end);
    }
    return ending;
}

/* Give the bytecode, and set `ending`. */
static JSValue compile_script(JSValueConst source, const char **ending)
{
    size_t length;
    const char *text = JS_ToCStringLen(context, &length, source);
    Script script = {.exported_value = -1};
    JSParseState *s = &script.parser;
    JSFunctionDef *body = text ? js_new_function_def(context, NULL, false, false, SCRIPT_NAME, 1, 1) : NULL;
    JSValue code = JS_EXCEPTION;
    if (body) {
        js_parse_init(context, s, text, length, SCRIPT_NAME, 1);
        s->allow_html_comments = true;
        s->cur_func = script.body = body;
        body->func_kind = JS_FUNC_ASYNC;
        body->in_function_body = body->has_this_binding = body->backtrace_barrier = true;
        body->has_arguments_binding = body->arguments_allowed = body->new_target_allowed = true;
        push_scope(s);
        body->body_scope = body->scope_level;
        if ((*ending = compile_body(&script))) {
            code = js_create_function(context, body);
        } else {
            if (s->token.val == TOK_EOF && !heap.failures)
                js_parse_error(s, "unexpected end of script");
            free_token(s, &s->token);
            js_free_function_def(context, body);
        }
    }
    JS_FreeCString(context, text);
    return code;
}
