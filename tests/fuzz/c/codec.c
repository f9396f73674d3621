/* The guest's JSON codec under libFuzzer, held against QuickJS's own. Its CSV reader and digests get the same bytes. */

/* QuickJS then gives each object a block of its own, which the sanitizer can watch. */
#define __SANITIZE_ADDRESS__ 1
#include <malloc.h>
#include <sanitizer/asan_interface.h>
#include <stdlib.h>

/* As in the guest's heap, memory follows each block. Here only a vector load may touch it. */
#define OVERREAD 32
static void *padded(char *block, size_t size)
{
    if (block)
        __asan_poison_memory_region(block + size, OVERREAD);
    return block;
}
#define malloc(size) padded(malloc((size) + OVERREAD), size)
#define calloc(count, size) padded(calloc(1, (count) * (size) + OVERREAD), (count) * (size))
#define realloc(block, size) padded(realloc(block, (size) + OVERREAD), size)
#define malloc_usable_size(block) (malloc_usable_size(block) - OVERREAD)

#include "quickjs.c"

#include "wasm_simd128.h"

#define ALWAYS_INLINE inline
#define get_item js_get_fast_array_element

static JSRuntime *runtime;
static JSContext *context;
static void schedule_collector(void) {}

#include "copying.c"
#include "buffer.c"
#include "json_number.c"
#include "json_string.c"
#include "json_keys.c"
#include "json_decode.c"
#include "json_revive.c"
#include "json_encode.c"
#include "json_builtins.c"
#include "digest.c"
#include "csv.c"
#include "csv_table.c"

/* QuickJS rounds what we keep as a BigInt, so those are compared as it would have read them. */
static const char CHECK[] =
    "(text, ours, hasFailed, parse, stringify) => {\n"
    "  let theirs;\n"
    "  try { theirs = JSON.parse(text); } catch { return hasFailed; }\n"
    "  if (hasFailed) return false;\n"
    "  const rounded = (key, value) => typeof value === 'bigint' ? Number(value) : value;\n"
    "  const signed = (key, value) => Object.is(value, -0) ? '-0' : rounded(key, value);\n"
    "  const write = (value, replacer, gap) => stringify({'': value}, replacer, undefined, gap);\n"
    "  return JSON.stringify(ours, signed) === JSON.stringify(theirs, signed)\n"
    "    && JSON.stringify(parse(text, signed)) === JSON.stringify(theirs, signed)\n"
    "    && write(theirs) === JSON.stringify(theirs)\n"
    "    && write(ours, rounded, ' ') === JSON.stringify(theirs, null, ' ')\n"
    "    && write(parse(write(ours))) === write(ours);\n"
    "}";

/* Reading all rows at once must agree with reading each, and a wide string with a narrow one. */
static const char CHECK_CSV[] =
    "(text, bytes, record, rows, digest) => {\n"
    "  digest(bytes, [20, 32, 48, 64][text.length % 4]);\n"
    "  const dialect = [44, text.length % 2], each = [], [names, start, end] = record(text, 0, ...dialect);\n"
    "  for (let next = [0, 0, 0]; !(next = record(text, next[2], ...dialect))[3] && next[0].length;) each.push(next[0]);\n"
    "  const columns = names.map((name, i) => names.indexOf(name) === i && name || undefined);\n"
    "  const [objects] = rows(text, end, ...dialect, columns, 1, names.length + 1, start, end);\n"
    "  const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);\n"
    "  return same(rows(text, 0, ...dialect)[0], each) && same(rows('\\u0100' + text, 1, ...dialect)[0], each)\n"
    "    && objects.every((row, n) => columns.every((name, i) => !name || row[name] === each[n + 1][i]));\n"
    "}";

static JSValue check, parse, stringify, check_csv, csv_record, csv_rows, digest;

int LLVMFuzzerInitialize(int *count, char ***arguments)
{
    context = JS_NewContext(runtime = JS_NewRuntime());
    JS_SetMaxStackSize(runtime, 0);
    check = JS_Eval(context, CHECK, strlen(CHECK), "check", JS_EVAL_TYPE_GLOBAL);
    parse = JS_NewCFunction(context, native_parse, "parse", 2);
    stringify = JS_NewCFunction(context, native_stringify, "stringify", 4);
    check_csv = JS_Eval(context, CHECK_CSV, strlen(CHECK_CSV), "check", JS_EVAL_TYPE_GLOBAL);
    csv_record = JS_NewCFunction(context, native_csv_record, "record", 4);
    csv_rows = JS_NewCFunction(context, native_csv_rows, "rows", 9);
    digest = JS_NewCFunction(context, native_digest, "digest", 2);
    return 0;
}

static size_t living_objects(void)
{
    size_t count = 0;
    struct list_head *link;
    list_for_each(link, &runtime->gc_obj_list)
        count += JS_GC_TYPE(list_entry(link, JSGCObjectHeader, link)) == JS_GC_OBJ_TYPE_JS_OBJECT;
    return count;
}

/* As the bridge does, on bytes that need not be UTF-8. With a limit, memory runs out somewhere on the way. */
static void cross_bridge(const char *text, size_t size, size_t spare)
{
    Buffer json;
    JS_SetMemoryLimit(runtime, spare ? runtime->malloc_state.malloc_size + spare : 0);
    JSValue value = json_decode(text, size, MAX_BRIDGE_DEPTH);
    if (!JS_IsException(value) && bridge_encode(&json, value, BRIDGE_FINITE, "it"))
        buffer_free(&json);
    JS_FreeValue(context, value);
    JS_FreeValue(context, JS_GetException(context));
    JS_SetMemoryLimit(runtime, 0);
}

static void compare(const char *bytes, size_t size)
{
    JSValue text = JS_NewStringLen(context, bytes, size);
    JSValue ours = JS_Call(context, parse, JS_UNDEFINED, 1, vc(&text));
    JS_FreeValue(context, JS_GetException(context));
    bool has_failed = JS_IsException(ours);
    JSValueConst arguments[] = {text, has_failed ? JS_UNDEFINED : ours, js_bool(has_failed), parse, stringify};
    if (!js_same_value(context, JS_Call(context, check, JS_UNDEFINED, countof(arguments), arguments), JS_TRUE))
        abort();
    JS_FreeValue(context, ours);
    JS_FreeValue(context, text);
}

static void compare_csv(const uint8_t *data, size_t size)
{
    JSValue text = JS_NewStringLen(context, (const char *)data, size), bytes = JS_NewUint8ArrayCopy(context, data, size);
    JSValueConst arguments[] = {text, bytes, csv_record, csv_rows, digest};
    if (!js_same_value(context, JS_Call(context, check_csv, JS_UNDEFINED, countof(arguments), arguments), JS_TRUE))
        abort();
    JS_FreeValue(context, text);
    JS_FreeValue(context, bytes);
}

/* With a limit, so that memory runs out somewhere on the way. */
static void read_csv(const char *bytes, size_t size, size_t spare)
{
    JSValue text = JS_NewStringLen(context, bytes, size);
    JSValueConst reading[] = {text, js_int32(0), js_int32(',')};
    JS_SetMemoryLimit(runtime, runtime->malloc_state.malloc_size + spare);
    JS_FreeValue(context, JS_Call(context, csv_rows, JS_UNDEFINED, countof(reading), reading));
    JS_FreeValue(context, JS_GetException(context));
    JS_SetMemoryLimit(runtime, 0);
    JS_FreeValue(context, text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = memcpy(calloc(size + 1, 1), data, size);
    compare(text, size);
    compare_csv((const uint8_t *)text, size);
    size_t before = living_objects();
    cross_bridge(text, size, 1 + hash_string8(data, size, 0) % (64 + 16 * size));
    cross_bridge(text, size, 0);
    read_csv(text, size, 1 + hash_string8(data, size, 0) % (64 + 16 * size));
    if (living_objects() > before)
        abort();
    free(text);
    return 0;
}
