/* The CSV reader. The prelude chooses the delimiter, names the columns and words the errors.
 *
 * It reads a string where it lies, so a position is an index of that string. */

#define CSV_INLINE static inline __attribute__((always_inline))

/* prelude/csv/records.js has the same numbers. */
typedef enum { CSV_SOUND, CSV_UNCLOSED_QUOTE, CSV_TEXT_AFTER_QUOTE, CSV_THREW } CsvFault;

typedef struct {
    JSValue text;
    const uint8_t *units;
    bool is_wide, is_padded;    /* padded: the spaces around a cell are no part of it */
    uint32_t delimiter, length, at;
    uint32_t record_start, quoted_cells;
    Buffer cells;               /* the values of the record that was read last */
} CsvReader;

CSV_INLINE uint32_t csv_unit(const CsvReader *reader, uint32_t at)
{
    return reader->is_wide ? ((const uint16_t *)reader->units)[at] : reader->units[at];
}

CSV_INLINE bool csv_holds(const CsvReader *reader, uint32_t at, uint32_t unit)
{
    return at < reader->length && csv_unit(reader, at) == unit;
}

CSV_INLINE bool csv_ends_line(const CsvReader *reader, uint32_t at)
{
    return at == reader->length || csv_unit(reader, at) == '\n' || csv_unit(reader, at) == '\r';
}

/* Give where the first of three characters stands, or the length of the text. */
CSV_INLINE uint32_t csv_find(const CsvReader *reader, uint32_t at, uint32_t a, uint32_t b, uint32_t c)
{
#define CSV_FIND(lanes, width) \
    for (; at < reader->length; at += VECTOR / width) { \
        v128_t next = wasm_v128_load(reader->units + at * width); \
        v128_t found = wasm_v128_or(wasm_##lanes##_eq(next, wasm_##lanes##_splat(a)), \
                                    wasm_##lanes##_eq(next, wasm_##lanes##_splat(b))); \
        uint32_t mask = wasm_i8x16_bitmask(wasm_v128_or(found, wasm_##lanes##_eq(next, wasm_##lanes##_splat(c)))); \
        if (mask) \
            return min_uint32(at + __builtin_ctz(mask) / width, reader->length); \
    }
    if (reader->is_wide) {
        CSV_FIND(i16x8, 2)
    } else {
        CSV_FIND(i8x16, 1)
    }
    return reader->length;
}

CSV_INLINE uint32_t csv_find_quote(const CsvReader *reader, uint32_t at) { return csv_find(reader, at, '"', '"', '"'); }

CSV_INLINE uint32_t csv_find_cell_end(const CsvReader *reader, uint32_t at)
{
    /* Cut to a byte, a wide delimiter would be taken for another character. */
    return csv_find(reader, at, reader->is_wide || reader->delimiter <= 0xff ? reader->delimiter : '\n', '\n', '\r');
}

CSV_INLINE uint32_t csv_skip_spaces(const CsvReader *reader, uint32_t at)
{
    while (csv_holds(reader, at, ' ') && reader->delimiter != ' ')
        at++;
    return at;
}

/* Copy a cell's text. It has `doubled` pairs of quotes, each of which stands for one. */
CSV_INLINE JSValue csv_string(const CsvReader *reader, uint32_t start, uint32_t end, uint32_t doubled)
{
    if (start == end)
        return js_empty_string(runtime);
    /* One wide character in a file must not double the size of every cell. */
    uint32_t all_bits = 0, length = end - start - doubled;
    for (uint32_t at = start; reader->is_wide && at < end; at++)
        all_bits |= csv_unit(reader, at);
    bool is_wide = all_bits > 0xff;
    JSString *string = js_alloc_string(context, length, is_wide);
    if (!string)
        return JS_EXCEPTION;
    uint8_t *bytes = str8(string);
    if (!doubled && is_wide == reader->is_wide) {
        copy_short(bytes, reader->units + (start << is_wide), length << is_wide);
    } else {
        for (uint32_t i = 0, at = start; i < length; i++) {
            uint32_t unit = csv_unit(reader, at);
            at += 1 + (doubled && unit == '"');
            if (is_wide)
                ((uint16_t *)bytes)[i] = unit;
            else
                bytes[i] = unit;
        }
    }
    if (!is_wide)
        bytes[length] = 0;
    return JS_MKPTR(JS_TAG_STRING, string);
}

/* Whether a cell only begins with a quotation, as `"Big" Joe` does. In `"a "b" c"` and `"a \"b"`, quotes are broken. */
static no_inline bool csv_begins_with_quotation(const CsvReader *reader, uint32_t opening, uint32_t closing)
{
    uint32_t end = csv_find_cell_end(reader, opening), before = csv_unit(reader, closing - 1);
    if (closing >= end || before == ' ' || before == '\\')
        return false;
    for (uint32_t at = opening + 1; at < end; at++)
        if (at != closing && csv_unit(reader, at) == '"')
            return false;
    return true;
}

/* Read up to the delimiter or line break that ends a cell. After a fault, the position is that of its opening quote. */
CSV_INLINE CsvFault csv_read_cell(CsvReader *reader, JSValue *value)
{
    uint32_t start = reader->at, first = csv_skip_spaces(reader, start), end, doubled = 0;
    bool is_quoted = csv_holds(reader, first, '"');
    if (is_quoted) {
        reader->at = first;
        for (end = csv_find_quote(reader, first + 1); csv_holds(reader, end + 1, '"'); doubled++)
            end = csv_find_quote(reader, end + 2);
        if (end == reader->length)
            return CSV_UNCLOSED_QUOTE;
        uint32_t after = csv_skip_spaces(reader, end + 1);
        is_quoted = csv_ends_line(reader, after) || csv_unit(reader, after) == reader->delimiter;
        if (!is_quoted && !csv_begins_with_quotation(reader, first, end))
            return CSV_TEXT_AFTER_QUOTE;
        reader->at = after;
    }
    if (is_quoted) {
        start = first + 1;
        reader->quoted_cells++;
    } else {
        reader->at = end = csv_find_cell_end(reader, first);
        if (reader->is_padded)
            for (start = first; end > start && csv_unit(reader, end - 1) == ' ';)
                end--;
    }
    *value = csv_string(reader, start, end, doubled);
    return JS_IsException(*value) ? CSV_THREW : CSV_SOUND;
}

static inline uint32_t csv_count(const CsvReader *reader) { return reader->cells.length / sizeof(JSValue); }
static inline JSValue *csv_cells(const CsvReader *reader) { return (JSValue *)reader->cells.data; }

static void csv_drop_cells(CsvReader *reader)
{
    for (uint32_t i = 0; i < csv_count(reader); i++)
        JS_FreeValue(context, csv_cells(reader)[i]);
    reader->cells.length = 0;
}

static JSValue csv_take_array(CsvReader *reader)
{
    uint32_t count = csv_count(reader);
    reader->cells.length = 0;
    return JS_NewArrayFrom(context, count, csv_cells(reader));
}

static inline bool csv_is_blank(JSValueConst cell)
{
    JSString *string = JS_VALUE_GET_STRING(cell);
    for (uint32_t i = 0; i < string->len; i++)
        if (string_get(string, i) != ' ' && string_get(string, i) != '\t')
            return false;
    return true;
}

/* A single `""` is how a writer keeps a row of empty values. Several come from one that quotes everything. */
static inline bool csv_is_empty_record(const CsvReader *reader)
{
    for (uint32_t i = 0; i < csv_count(reader); i++) {
        JSValue cell = csv_cells(reader)[i];
        if (reader->quoted_cells ? JS_VALUE_GET_STRING(cell)->len : !csv_is_blank(cell))
            return false;
    }
    return reader->quoted_cells != 1;
}

/* Read the next record that is not empty. At the end of the text it has no cells. */
static CsvFault csv_read_record(CsvReader *reader)
{
    for (;;) {
        csv_drop_cells(reader);
        while (reader->at < reader->length && csv_ends_line(reader, reader->at))
            reader->at++;
        reader->record_start = reader->at;
        reader->quoted_cells = 0;
        if (reader->at == reader->length)
            return CSV_SOUND;
        for (;; reader->at++) {
            if (!buffer_reserve(&reader->cells, sizeof(JSValue)))
                return CSV_THREW;
            CsvFault fault = csv_read_cell(reader, csv_cells(reader) + csv_count(reader));
            if (fault)
                return fault;
            reader->cells.length += sizeof(JSValue);
            if (!csv_holds(reader, reader->at, reader->delimiter))
                break;
        }
        if (!csv_is_empty_record(reader))
            return CSV_SOUND;
    }
}

/* Take the four arguments with which both natives begin: text, position, delimiter (a code unit) and isPadded. */
static bool csv_open(CsvReader *reader, JSValueConst *argv)
{
    *reader = (CsvReader){.is_padded = JS_ToBool(context, argv[3])};
    if (JS_ToUint32(context, &reader->at, argv[1]) || JS_ToUint32(context, &reader->delimiter, argv[2]) ||
        JS_IsException(reader->text = JS_ToString(context, argv[0])))
        return false;
    JSString *string = JS_VALUE_GET_STRING(reader->text);
    reader->units = str8(string);
    reader->is_wide = string->is_wide_char;
    reader->length = string->len;
    reader->at = min_uint32(reader->at, reader->length);
    return true;
}

/* Free the reader, and give an array of the parts. Takes the first, which may be an exception. */
static JSValue csv_close(CsvReader *reader, JSValue *parts, int count)
{
    csv_drop_cells(reader);
    buffer_free(&reader->cells);
    JS_FreeValue(context, reader->text);
    return JS_IsException(parts[0]) ? JS_EXCEPTION : JS_NewArrayFrom(context, count, parts);
}

/* csvRecord(text, position, delimiter, isPadded): [cells, start, end, fault] of the next record. */
NATIVE(native_csv_record)
{
    CsvReader reader;
    if (!csv_open(&reader, argv))
        return JS_EXCEPTION;
    CsvFault fault = csv_read_record(&reader);
    JSValue cells = fault == CSV_THREW ? JS_EXCEPTION : csv_take_array(&reader);
    JSValue parts[] = {cells, js_int32(reader.record_start), js_int32(reader.at), js_int32(fault)};
    return csv_close(&reader, parts, countof(parts));
}
