/* The guest is one translation unit, so that our files reach QuickJS's shapes, strings and frames. */

#include <wasm_simd128.h>

/* Wasm has no computed jump, so a plain `switch` is the faster interpreter. QuickJS chooses it by this name. */
#define EMSCRIPTEN
#include "cutils.h"
#include "libregexp.h"
#include "quickjs.h"

/* QuickJS uses these of ours in place of its own. */
#include "copying.c"
#include "matching.c"
#define lre_exec(...) match_from(__VA_ARGS__)
typedef int Comparison(const void *, const void *, void *);
static void sort_any(void *items, size_t count, size_t size, Comparison *compare, void *state);
#define rqsort(...) sort_any(__VA_ARGS__)
/* QuickJS defines this one in the same file. Its first word tells the definition, which is renamed, from a call. */
static JSCFunction js_Date_parse;
#define js_Date_parse(first, ...) DATE_PARSE_##first, __VA_ARGS__)
#define DATE_PARSE_JSContext stock_date_parse(JSContext
#define DATE_PARSE_ctx (js_Date_parse)(ctx

#include "quickjs.c"

#define EXPORT(name) __attribute__((export_name(name)))

/* A guest has one runtime and one context, and both end with its memory. */
static JSRuntime *runtime;
static JSContext *context;

/* Each file uses only those above it. */
#include "system.c"
#include "heap.c"
#include "sorting.c"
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
#include "inspection.c"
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
#include "setup.c"
