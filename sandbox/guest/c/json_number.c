/* JSON numbers. Common ones are converted exactly in 64 bits; QuickJS's slower routines take the rest. */

#define HIDDEN_BIT (1ull << 52)
#define EXPONENT_BIAS 1075
#define MAX_EXACT_DIGITS 19
#define NUMBER_TEXT_SIZE 48

static const double POWERS_OF_TEN[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                       1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

static inline bool is_decimal(uint8_t byte) { return (uint8_t)(byte - '0') < 10; }

/* Find the double nearest to digits / 10^places. */
static bool divide_exactly(uint64_t digits, int places, double *quotient)
{
    *quotient = (double)digits / POWERS_OF_TEN[places];
    if (digits <= MAX_SAFE_INTEGER)
        return true;
    /* The estimate may be off by a unit. Its remainder is small, so it survives arithmetic modulo 2^64. */
    uint64_t bits = float64_as_uint64(*quotient), mantissa = (bits & (HIDDEN_BIT - 1)) | HIDDEN_BIT;
    int shift = EXPONENT_BIAS - (int)(bits >> 52) - places;
    if (shift < 0 || shift > 63 || mantissa < HIDDEN_BIT + 4 || mantissa > 2 * HIDDEN_BIT - 4)
        return false;
    int64_t unit = POWERS_OF_TEN[places] / (double)(1 << places);
    int64_t remainder = (digits << shift) - mantissa * unit;
    for (; 2 * remainder > unit; remainder -= unit)
        bits++;
    for (; 2 * remainder < -unit; remainder += unit)
        bits--;
    *quotient = uint64_as_float64(bits);
    return true;
}

static JSValue read_big_integer(const uint8_t *start, const uint8_t *end)
{
    JSValue text = js_new_string8_len(context, (const char *)start, end - start);
    return JS_IsException(text) ? text : JS_StringToBigInt(context, text);
}

/* Read a number and advance. Give JS_UNINITIALIZED if the text is not one. */
static inline JSValue read_number(const uint8_t **cursor)
{
    const uint8_t *start = *cursor, *first = start + (*start == '-'), *at = first;
    bool negative = first != start;
    uint64_t digits = 0;
    for (; is_decimal(*at); at++)
        digits = digits * 10 + (*at - '0');
    int count = at - first, places = 0;
    if (count == 0 || (count > 1 && *first == '0'))
        return JS_UNINITIALIZED;
    if (*at != '.' && (*at | 32) != 'e') {
        *cursor = at;
        if (count > 16 || digits > MAX_SAFE_INTEGER)
            return read_big_integer(start, at);
        return negative && !digits ? js_float64(-0.0) : js_int64(negative ? -(int64_t)digits : (int64_t)digits);
    }
    if (*at == '.') {
        for (at++; is_decimal(*at); at++, places++)
            digits = digits * 10 + (*at - '0');
        if (!places)
            return JS_UNINITIALIZED;
    }
    bool simple = count - (*first == '0') + places <= MAX_EXACT_DIGITS;
    if ((*at | 32) == 'e') {
        simple = false;
        at += 1 + (at[1] == '+' || at[1] == '-');
        if (!is_decimal(*at))
            return JS_UNINITIALIZED;
        while (is_decimal(*at))
            at++;
    }
    *cursor = at;
    double magnitude;
    if (!simple || !divide_exactly(digits, places, &magnitude)) {
        JSATODTempMem scratch;
        magnitude = js_atod((const char *)first, NULL, 10, 0, &scratch);
    }
    return js_number(negative ? -magnitude : magnitude);
}

/* Write the fewest digits that read back as the same finite double, and return their length. */
static int format_double(char text[NUMBER_TEXT_SIZE], double number, int flags)
{
    if (fabs(number) <= MAX_SAFE_INTEGER && number == trunc(number))
        return i64toa(text, (int64_t)number);
    uint64_t bits = float64_as_uint64(fabs(number));
    /* In half units of the last place, so that `margin` is the distance at which another double is as near. */
    int shift = EXPONENT_BIAS + 1 - (int)(bits >> 52);
    if (shift < 2 || shift > 60) {
        JSDTOATempMem scratch;
        return js_dtoa(text, number, 10, 0, JS_DTOA_FORMAT_FREE | flags, &scratch);
    }
    uint64_t scaled = ((bits & (HIDDEN_BIT - 1)) | HIDDEN_BIT) << 1, one = 1ull << shift;
    uint64_t fraction = scaled & (one - 1), margin = 1;
    char *at = text;
    if (number < 0)
        *at++ = '-';
    at += u64toa(at, scaled >> shift);
    *at++ = '.';
    for (;;) {
        fraction *= 10;
        margin *= 10;
        int digit = fraction >> shift;
        fraction &= one - 1;
        bool down = fraction < margin, up = fraction + margin > one;
        if (down && up)
            up = 2 * fraction > one || (2 * fraction == one && digit % 2);
        *at++ = '0' + digit + up;
        if (down || up)
            return at - text;
    }
}
