/* `JSON.parse` with a reviver. QuickJS's parser does the work, since it records the source of each value. */

static bool widen_integers(JSONParseRecord *record, const char *text);

/* Takes the key. */
static bool widen_member(JSValueConst holder, JSAtom key, JSONParseRecord *member, const char *text)
{
    bool widened = widen_integers(member, text) &&
                   (!JS_IsBigInt(member->value) ||
                    JS_DefinePropertyValue(context, holder, key, js_dup(member->value), JS_PROP_C_W_E) >= 0);
    JS_FreeAtom(context, key);
    return widened;
}

static bool widen_object(JSONParseRecord *record, const char *text)
{
    JSONParseRecordEntry *first = record->u.obj.entries, *end = first + record->u.obj.count;
    /* Of a repeated key the object holds the last value, but QuickJS may find the first record. */
    for (JSONParseRecordEntry *entry = first; entry < end; entry++) {
        JSONParseRecord *found = json_parse_record_find(record, entry->atom), later = entry->parse_record;
        if (found < &entry->parse_record) {
            entry->parse_record = *found;
            *found = later;
        }
    }
    for (JSONParseRecordEntry *entry = first; entry < end; entry++)
        if (json_parse_record_find(record, entry->atom) == &entry->parse_record &&
            !widen_member(record->value, JS_DupAtom(context, entry->atom), &entry->parse_record, text))
            return false;
    return true;
}

/* Read again each number that may have lost digits. Give false after throwing. */
static bool widen_integers(JSONParseRecord *record, const char *text)
{
    if (JS_IsArray(record->value)) {
        for (int i = 0; i < record->u.array.count; i++)
            if (!widen_member(record->value, __JS_AtomFromUInt32(i), &record->u.array.elements[i], text))
                return false;
    } else if (JS_IsObject(record->value)) {
        return widen_object(record, text);
    } else if (JS_TAG_IS_FLOAT64(JS_VALUE_GET_TAG(record->value)) &&
               fabs(JS_VALUE_GET_FLOAT64(record->value)) > MAX_SAFE_INTEGER) {
        const uint8_t *source = (const uint8_t *)text + record->u.primitive.source_pos;
        JSValue exact = read_number(&source);
        if (read_failed(exact))
            return !JS_IsException(exact);
        record->value = exact;
    }
    return true;
}

static JSValue json_revive(const char *text, uint32_t length, JSValueConst reviver)
{
    JSValue result = JS_EXCEPTION, root = JS_NewObject(context);
    if (JS_IsException(root))
        return root;
    JSONParseRecord record;
    json_parse_record_init_obj(context, &record, root);
    JSONParseRecord *member = json_parse_record_add(context, &record, JS_ATOM_empty_string, &(int){0});
    JSValue value = member ? JS_ParseJSON_internal(context, text, length, "<input>", member) : JS_EXCEPTION;
    if (!JS_IsException(value) &&
        JS_DefinePropertyValue(context, root, JS_ATOM_empty_string, value, JS_PROP_C_W_E) >= 0 &&
        widen_integers(&record, text))
        result = internalize_json_property(context, root, JS_ATOM_empty_string, reviver, text, &record);
    json_free_parse_record(context, &record);
    JS_FreeValue(context, root);
    return result;
}
