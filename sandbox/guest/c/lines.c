/* The source lines of a function's bytecode, read in one pass. QuickJS's `find_line_num` begins anew each time. */

typedef struct {
    const JSFunctionBytecode *code;
    int offset;     /* of the first entry in the table that is not yet passed */
    uint32_t pc;
    int line;
} Lines;

static Lines lines_of(const JSFunctionBytecode *code) { return (Lines){.code = code, .line = code->line_num}; }

/* Give the line of an instruction, which may not lie before the last one that was asked about. */
static int line_at(Lines *lines, const uint8_t *instruction)
{
    const JSFunctionBytecode *code = lines->code;
    while (lines->offset < code->pc2line_len) {
        const uint8_t *entry = code->pc2line_buf + lines->offset, *end = code->pc2line_buf + code->pc2line_len;
        int packed = *entry++ - PC2LINE_OP_FIRST;
        uint32_t bytes = packed / PC2LINE_RANGE;
        int32_t rows = packed % PC2LINE_RANGE + PC2LINE_BASE, columns;
        if (packed < 0) {
            entry += get_leb128(&bytes, entry, end);
            entry += get_sleb128(&rows, entry, end);
        }
        entry += get_sleb128(&columns, entry, end);
        if (code->byte_code_buf + lines->pc + bytes > instruction)
            break;
        *lines = (Lines){code, entry - code->pc2line_buf, lines->pc + bytes, lines->line + rows};
    }
    return lines->line;
}
