/* Facts that few scripts need, such as time zones. They lie outside the heap, so they count against no limit, and a VM
 * that does not ask never touches their pages. packaging/guest_tables.py makes them. */

/* The linker leaves room for them between the stack and the static data. They begin with a count of entries. */
#define TABLES ((const char *)(2u << 20))

/* The entries are in the order of their keys. */
typedef struct {
    uint32_t key, value;    /* where each begins within the tables; both end in a zero byte */
} TableEntry;

static int compare_table_key(const void *key, const void *entry)
{
    return strcmp(key, TABLES + ((const TableEntry *)entry)->key);
}

/* lookUp(key): a new copy of its value, or undefined. */
NATIVE(native_look_up)
{
    const char *key = JS_ToCString(ctx, argv[0]);
    if (!key)
        return JS_EXCEPTION;
    const uint32_t *count = (const uint32_t *)TABLES;
    const TableEntry *entry = bsearch(key, count + 1, *count, sizeof *entry, compare_table_key);
    JS_FreeCString(ctx, key);
    if (!entry)
        return JS_UNDEFINED;
    const char *value = TABLES + entry->value;
    return json_decode(value, strlen(value), INT_MAX);
}
