/* All the records of a CSV text, as arrays or as objects that share one shape. */

typedef struct {
    JSValue model;              /* an object with the shape of every row */
    Buffer is_named;            /* a byte for each column */
    uint32_t fewest, most;      /* cells in a record */
    uint32_t start, end;        /* of the header in the text */
} CsvHeader;

/* Take the arguments names, fewest, most, start and end. A column whose name is not a string has none. */
static bool csv_take_header(CsvHeader *header, JSValueConst *argv)
{
    uint32_t columns, named = 0;
    if (JS_IsException(header->model = JS_NewObject(context)) || js_get_length32(context, &columns, argv[0]) ||
        JS_ToUint32(context, &header->fewest, argv[1]) || JS_ToUint32(context, &header->most, argv[2]) ||
        JS_ToUint32(context, &header->start, argv[3]) || JS_ToUint32(context, &header->end, argv[4]))
        return false;
    for (uint32_t i = 0; i < columns; i++) {
        JSValue name = JS_GetPropertyUint32(context, argv[0], i);
        bool is_named = JS_IsString(name);
        if (!is_named)
            JS_FreeValue(context, name);
        if (JS_IsException(name) ||
            (is_named && JS_DefinePropertyValueValue(context, header->model, name, JS_NULL, JS_PROP_C_W_E) < 0) ||
            !buffer_put(&header->is_named, is_named))
            return false;
        named += is_named;
        if (is_named)
            header->fewest = max_uint32(header->fewest, i + 1);
    }
    JSShape *shape = JS_VALUE_GET_OBJ(header->model)->shape;
    if (shape->is_hashed && shape->prop_count == named)
        return true;
    JS_ThrowTypeError(context, "The columns must have different names");
    return false;
}

static inline bool csv_is_named(const CsvHeader *header, uint32_t column)
{
    return column < header->is_named.length && header->is_named.data[column];
}

/* As where files were joined, each perhaps with its byte order mark. */
static inline bool csv_repeats_header(const CsvReader *reader, const CsvHeader *header)
{
    uint32_t start = reader->record_start + csv_holds(reader, reader->record_start, 0xfeff);
    if (reader->at - start != header->end - header->start || header->start >= header->end || header->end > start)
        return false;
    for (uint32_t i = 0; start + i < reader->at; i++)
        if (csv_unit(reader, start + i) != csv_unit(reader, header->start + i))
            return false;
    return true;
}

static inline bool csv_fits_header(const CsvReader *reader, const CsvHeader *header)
{
    uint32_t count = csv_count(reader);
    if (count < header->fewest || count > header->most || csv_repeats_header(reader, header))
        return false;
    if (count > JS_VALUE_GET_OBJ(header->model)->shape->prop_count)
        for (uint32_t i = 0; i < count; i++)
            if (!csv_is_named(header, i) && !csv_is_blank(csv_cells(reader)[i]))
                return false;
    return true;
}

static inline JSValue csv_take_object(CsvReader *reader, const CsvHeader *header)
{
    JSShape *shape = JS_VALUE_GET_OBJ(header->model)->shape;
    JSValue *cells = csv_cells(reader);
    uint32_t count = csv_count(reader);
    if (count > shape->prop_count) {
        for (uint32_t i = 0, kept = 0; i < count; i++) {
            if (csv_is_named(header, i))
                cells[kept++] = cells[i];
            else
                JS_FreeValue(context, cells[i]);
        }
    }
    reader->cells.length = 0;
    return JS_NewObjectFromShape(context, js_dup_shape(shape), JS_CLASS_OBJECT, (JSProperty *)cells);
}

/* Read until the text ends, or a record is faulty or does not fit. With no header, each row is an array. */
static JSValue csv_read_rows(CsvReader *reader, const CsvHeader *header)
{
    JSValue rows = JS_NewArray(context);
    while (!JS_IsException(rows)) {
        CsvFault fault = csv_read_record(reader);
        if (fault != CSV_THREW && (fault || !csv_count(reader) || (header && !csv_fits_header(reader, header))))
            break;
        JSValue row = fault ? JS_EXCEPTION : header ? csv_take_object(reader, header) : csv_take_array(reader);
        if (JS_IsException(row) || add_fast_array_element(context, JS_VALUE_GET_OBJ(rows), row, JS_PROP_THROW) < 0)
            set_value(context, &rows, JS_EXCEPTION);
    }
    return rows;
}

/* csvRows(text, position, delimiter, isPadded, names, fewest, most, start, end): [rows, where reading stopped].
 * The last five describe the header, and are undefined if there is none. */
NATIVE(native_csv_rows)
{
    CsvReader reader;
    CsvHeader header = {.model = JS_UNDEFINED};
    JSValue rows = JS_EXCEPTION;
    bool has_header = !JS_IsUndefined(argv[4]);
    if (!csv_open(&reader, argv))
        return JS_EXCEPTION;
    if (!has_header || csv_take_header(&header, argv + 4)) {
        CollectorPause pause = pause_collector();
        rows = csv_read_rows(&reader, has_header ? &header : NULL);
        resume_collector(pause);
    }
    JS_FreeValue(ctx, header.model);
    buffer_free(&header.is_named);
    return csv_close(&reader, (JSValue[]){rows, js_int32(reader.record_start)}, 2);
}
