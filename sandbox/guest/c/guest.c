/* The guest is one translation unit, so that our files reach QuickJS's shapes, strings and frames. */

#include <wasm_simd128.h>

/* Wasm has no computed jump, so a plain `switch` is the faster interpreter. QuickJS chooses it by this name. */
#define EMSCRIPTEN
#include "cutils.h"
#include "dtoa.h"
#include "libregexp.h"
#include "quickjs.h"

#define ALWAYS_INLINE inline __attribute__((always_inline))

/* QuickJS uses these of ours in place of its own. */
#include "copying.c"
#include "matching.c"
#define lre_exec(...) match_from(__VA_ARGS__)
typedef int Comparison(const void *, const void *, void *);
static void sort_any(void *items, size_t count, size_t size, Comparison *compare, void *state);
#define rqsort(...) sort_any(__VA_ARGS__)
static int format_number(char *text, double number, int radix, int places, int flags, JSDTOATempMem *scratch);
#define js_dtoa(...) format_number(__VA_ARGS__)

/* QuickJS defines these in the same file. The first word tells the definition, which is renamed, from a call. */
static JSCFunction js_Date_parse;
#define js_Date_parse(first, ...) DATE_PARSE_##first, __VA_ARGS__)
#define DATE_PARSE_JSContext stock_date_parse(JSContext
#define DATE_PARSE_ctx (js_Date_parse)(ctx

#define JS_DefinePropertyValue(first, ...) DEFINE_VALUE_##first, __VA_ARGS__)
#define DEFINE_VALUE_JSContext stock_define_value(JSContext
#define DEFINE_VALUE_ctx (JS_DefinePropertyValue)(ctx

static int define_at(JSContext *ctx, JSValueConst object, JSValue key, JSValue value, int flags);
#define JS_DefinePropertyValueValue(first, ...) DEFINE_AT_##first, __VA_ARGS__)
#define DEFINE_AT_JSContext stock_define_at(JSContext
#define DEFINE_AT_ctx define_at(ctx
#define DEFINE_AT_context define_at(context

static ALWAYS_INLINE bool get_item(JSContext *ctx, JSObject *p, uint32_t index, JSValue *item);
#define js_get_fast_array_element(first, ...) GET_ITEM_##first, __VA_ARGS__)
#define GET_ITEM_JSContext stock_get_item(JSContext
#define GET_ITEM_ctx get_item(ctx

struct JSString;
static int find_character(struct JSString *string, int character, int from);
#define string_indexof_char(first, ...) FIND_CHARACTER_##first, __VA_ARGS__)
#define FIND_CHARACTER_JSString stock_find_character(JSString
#define FIND_CHARACTER_JS_VALUE_GET_STRING find_character(JS_VALUE_GET_STRING
#define FIND_CHARACTER_p find_character(p
#define FIND_CHARACTER_p1 find_character(p1
#define FIND_CHARACTER_rp find_character(rp
#define FIND_CHARACTER_strp find_character(strp

/* Nearly every value passes through these, and a call costs more than their work. */
struct JSProperty;
static ALWAYS_INLINE void *js_arena_malloc(JSRuntime *rt, size_t size);
static ALWAYS_INLINE void free_property(JSRuntime *rt, struct JSProperty *pr, int prop_flags);
static ALWAYS_INLINE struct JSString *js_alloc_string_rt(JSRuntime *rt, int max_len, int is_wide_char);

#include "quickjs.c"
#undef JS_DefinePropertyValue
#undef js_dtoa

#define EXPORT(name) __attribute__((export_name(name)))

/* A guest has one runtime and one context, and both end with its memory. */
static JSRuntime *runtime;
static JSContext *context;

/* Each file uses only those above it. */
#include "system.c"
#include "heap.c"
#include "sorting.c"
#include "properties.c"
#include "buffer.c"
#include "json_number.c"
#include "json_string.c"
#include "json_keys.c"
#include "json_decode.c"
#include "json_revive.c"
#include "json_encode.c"
#include "json_builtins.c"
#include "mailbox.c"
#include "outcome.c"
#include "output.c"
#include "requests.c"
#include "blobs.c"
#include "modules.c"
#include "compile.c"
#include "lines.c"
#include "inspection.c"
#include "sketches.c"
#include "written_calls.c"
#include "random.c"
#include "utf8.c"
#include "tables.c"
#include "digest.c"
#include "csv.c"
#include "csv_table.c"
#include "natives.c"
#include "dates.c"
#include "step.c"
#include "iterators.c"
#include "strings.c"
#include "setup.c"
