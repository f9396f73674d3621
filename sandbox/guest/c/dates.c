/* `Date.parse` and `new Date(text)`. QuickJS misreads common forms, and V8 makes a date of almost anything. This reads
 * only text in which every part has a plain meaning, and gives what V8 gives for it. All else is NaN.
 *
 * It goes beyond V8 in two forms: the comma in Python's logs, and a Date's own text for a year before 100. */

/* `Slot.level` in prelude/slots.js. */
#define LEVEL_SLOT 5
#define END_OF_TEXT (-1)

typedef struct {
    JSString *text;
    uint32_t at;
    int year, month, day, hour, minute, second, millisecond;
    int offset;     /* minutes east of UTC */
    bool has_time, has_zone;
} DateReader;

static const char *const MONTH_WORDS[] = {"january", "february", "march",     "april",   "may",      "june",
                                          "july",    "august",   "september", "october", "november", "december"};
static const char *const WEEKDAY_WORDS[] = {"sunday",   "monday", "tuesday", "wednesday",
                                            "thursday", "friday", "saturday"};
static const char *const HALF_DAY_WORDS[] = {"am", "pm"};
/* Those of RFC 2822. Others, such as IST, mean several zones. */
static const char *const ZONE_WORDS[] = {"z",   "ut",  "utc", "gmt", "edt", "est",
                                         "cdt", "cst", "mdt", "mst", "pdt", "pst"};
static const int8_t ZONE_HOURS[] = {0, 0, 0, 0, -4, -5, -5, -6, -6, -7, -7, -8};

static inline int date_peek(const DateReader *date, uint32_t ahead)
{
    return date->at + ahead < date->text->len ? string_get(date->text, date->at + ahead) : END_OF_TEXT;
}

static inline bool date_is_digit(int c) { return c >= '0' && c <= '9'; }
static inline bool date_is_letter(int c) { return (c | 32) >= 'a' && (c | 32) <= 'z'; }
static inline bool date_is_sign(int c) { return c == '+' || c == '-'; }
static inline bool date_is_space(int c) { return c == ' ' || (c >= '\t' && c <= '\r') || c == 0xA0 || c == 0x202F; }
static inline bool date_has_ended(const DateReader *date) { return date->at == date->text->len; }

static inline bool date_take(DateReader *date, int c)
{
    bool is_next = date_peek(date, 0) == c;
    date->at += is_next;
    return is_next;
}

/* Read a whole run of digits, if it has from `least` to `most` of them, and give how many. Otherwise give 0. */
static inline int date_number(DateReader *date, int least, int most, int *value)
{
    int count = 0, number = 0;
    for (int c; count <= most && date_is_digit(c = date_peek(date, count)); count++)
        number = number * 10 + c - '0';
    if (count < least || count > most)
        return 0;
    date->at += count;
    *value = number;
    return count;
}

/* Read one of the words, or three or more of its first letters, and give its place from 1. Otherwise give 0. */
static int date_word_among(DateReader *date, const char *const *words, int count)
{
    if (!date_is_letter(date_peek(date, 0)))
        return 0;
    for (int place = 0; place < count; place++) {
        int length = 0;
        while (words[place][length] && words[place][length] == (date_peek(date, length) | 32))
            length++;
        if ((length >= 3 || !words[place][length]) && !date_is_letter(date_peek(date, length))) {
            date->at += length;
            return place + 1;
        }
    }
    return 0;
}

#define date_word(date, words) date_word_among(date, words, countof(words))

/* Pass over spaces, commas and mail's comments, and say whether there were any. */
static bool date_gap(DateReader *date)
{
    uint32_t start = date->at, depth = 0;
    for (uint32_t ahead = 0;;) {
        int c = date_peek(date, ahead++);
        if (c == '(')
            depth++;
        else if (depth && c == ')')
            depth--;
        else if (c <= 0 || !(depth || c == ',' || date_is_space(c)))
            return date->at > start;
        if (!depth) {
            date->at += ahead;
            ahead = 0;
        }
    }
}

static bool read_fraction(DateReader *date)
{
    uint32_t count = 0;
    for (int c; date_is_digit(c = date_peek(date, count)); count++)
        if (count < 3)
            date->millisecond += (c - '0') * (count == 0 ? 100 : count == 1 ? 10 : 1);
    date->at += count;
    /* V8 drops the leading zeros of more than nine digits, and in ISO 8601 sees any digit that passes 24:00:00. */
    return count && (count <= 9 || date->millisecond >= 100) && (date->hour < 24 || count <= 3);
}

/* 10:00, 10:00:00 or 10:00:00.123, with at least `width` digits in each part. */
static bool read_clock(DateReader *date, int width)
{
    date->has_time = true;
    if (!(date_number(date, width, 2, &date->hour) && date_take(date, ':')))
        return false;
    if (!date_number(date, width, 2, &date->minute))
        return false;
    if (!date_take(date, ':'))
        return true;
    return date_number(date, width, 2, &date->second) && (!date_take(date, '.') || read_fraction(date));
}

/* +05:30 or +0530, and outside ISO 8601 also +05, +5, +530 and +5:30. */
static bool read_offset(DateReader *date, bool is_iso)
{
    int sign = date_peek(date, 0) == '-' ? -1 : 1, hours, minutes = 0;
    date->at++;
    int digits = date_number(date, is_iso ? 2 : 1, 4, &hours);
    if (digits == 4 || (digits == 3 && !is_iso)) {
        minutes = hours % 100;
        hours /= 100;
    } else if (!digits || digits == 3 || (date_take(date, ':') ? !date_number(date, 2, 2, &minutes) : is_iso)) {
        return false;
    }
    date->has_zone = true;
    date->offset = sign * (hours * 60 + minutes);
    return hours < 24 && minutes < 60;
}

/* ECMAScript's own form, such as 2026-03-01T10:00:00Z. */
static bool read_iso(DateReader *date)
{
    bool is_negative = date_take(date, '-');
    int digits = is_negative || date_take(date, '+') ? 6 : 4;
    if (!date_number(date, digits, digits, &date->year) || (is_negative && !date->year))
        return false;
    date->year *= is_negative ? -1 : 1;
    if (date_take(date, '-') && !date_number(date, 2, 2, &date->month))
        return false;
    if (date_take(date, '-') && !date_number(date, 2, 2, &date->day))
        return false;
    if (!(date_take(date, 'T') || date_take(date, 't')))
        return date_has_ended(date);
    if (!read_clock(date, 2))
        return false;
    if (date_is_sign(date_peek(date, 0)))
        return read_offset(date, true) && date_has_ended(date);
    date->at += (date_peek(date, 0) | 32) == 'z';
    return date_has_ended(date);
}

/* EST, GMT+0100, +0100, Go's "-0500 EST", or nothing. An offset alone needs a time before it. */
static bool read_zone(DateReader *date)
{
    if (date->has_zone)
        return true;
    int zone = date_word(date, ZONE_WORDS);
    if (zone) {
        date->has_zone = true;
        date->offset = ZONE_HOURS[zone - 1] * 60;
        date_gap(date);
    }
    if (date_is_sign(date_peek(date, 0))) {
        if (date->offset || !(zone || date->has_time) || !read_offset(date, false))
            return false;
        if (!date_gap(date))
            return date_has_ended(date);
        if ((zone = date_word(date, ZONE_WORDS)) && date->offset != ZONE_HOURS[zone - 1] * 60)
            return false;
        date_gap(date);
    }
    return true;
}

static bool is_at_time(const DateReader *date)
{
    return !date->has_time && date_is_digit(date_peek(date, 0)) &&
           date_peek(date, date_is_digit(date_peek(date, 1)) ? 2 : 1) == ':';
}

/* A time of day with its AM or PM and its zone, if one comes next. */
static bool read_time(DateReader *date)
{
    if (!is_at_time(date))
        return true;
    bool has_comma = date_peek(date, 2) == ':' && date_peek(date, 5) == ':' && date_peek(date, 8) == ',';
    if (!read_clock(date, 1))
        return false;
    /* Python's logs: 10:00:00,123 */
    if (has_comma && date_take(date, ',') && !date_number(date, 3, 3, &date->millisecond))
        return false;
    int next = date_peek(date, 0);
    bool ends_well = next == END_OF_TEXT || date_is_space(next) || date_is_sign(next) || (next | 32) == 'z';
    /* V8 lets anything follow a fraction, as in "10:00:00.123UTC". */
    if (!ends_well && !(date->millisecond && date_is_letter(next)))
        return false;
    date_gap(date);
    int half = date_word(date, HALF_DAY_WORDS);
    if (half) {
        if (date->hour > 12)
            return false;
        date->hour = date->hour % 12 + (half - 1) * 12;
        date_gap(date);
    }
    return read_zone(date);
}

/* V8 moves a year below 100 to another century, even if it has four digits. */
static bool read_full_year(DateReader *date) { return date_number(date, 4, 6, &date->year) && date->year >= 100; }

static bool read_year(DateReader *date)
{
    if (!date_number(date, 2, 2, &date->year))
        return read_full_year(date);
    date->year += date->year < 50 ? 2000 : 1900;
    return true;
}

static bool read_month_name(DateReader *date)
{
    int month = date_word(date, MONTH_WORDS);
    if (month) {
        date->month = month;
        date->at += date_peek(date, 0) == '.' && date_peek(date, 1) != '-';
    }
    return month;
}

/* What parts a month's name from the day and the year, and those from each other. */
static bool date_separator(DateReader *date) { return date_take(date, '-') || date_take(date, '/') || date_gap(date); }

/* After "Mar": "1, 2026", "2026", or ctime's "1 10:00:00 2026". */
static bool read_after_month(DateReader *date)
{
    date_separator(date);
    if (!date_number(date, 1, 2, &date->day))
        return read_full_year(date);
    if (!date_gap(date))
        return date_separator(date) && read_year(date);
    return is_at_time(date) ? read_time(date) && read_full_year(date) : read_year(date);
}

/* After "2026": "-03-01", "/3/1", ".03.01", "-03" or " Mar 1". */
static bool read_after_year(DateReader *date)
{
    int mark = date_peek(date, 0);
    if ((mark == '-' || mark == '/' || mark == '.') && date_is_digit(date_peek(date, 1))) {
        date->at++;
        return date_number(date, 1, 2, &date->month) &&
               (date_take(date, mark) ? date_number(date, 1, 2, &date->day) : mark != '.' && date_has_ended(date));
    }
    return date_separator(date) && read_month_name(date) && date_separator(date) &&
           date_number(date, 1, 2, &date->day);
}

/* After "3": " Mar 2026", or the American "/1/2026" and "-1-2026". V8 wrongly takes 3.1.2026 for American too. */
static bool read_after_number(DateReader *date, int number)
{
    int mark = date_peek(date, 0);
    if ((mark == '-' || mark == '/') && date_is_digit(date_peek(date, 1))) {
        date->at++;
        date->month = number;
        return date_number(date, 1, 2, &date->day) && date_take(date, mark) &&
               (mark == '/' ? read_year(date) : read_full_year(date));
    }
    date->day = number;
    date_separator(date);
    if (!read_month_name(date))
        return false;
    date_separator(date);
    return is_at_time(date) ? read_time(date) && read_full_year(date) : read_year(date);
}

static bool read_day(DateReader *date)
{
    int number;
    if (read_month_name(date))
        return read_after_month(date);
    if (date_number(date, 1, 2, &number))
        return read_after_number(date, number);
    return read_full_year(date) && read_after_year(date);
}

/* Any other form: perhaps a weekday, then a day with its year, and perhaps a time and a zone. */
static bool read_other_form(DateReader *date)
{
    date_gap(date);
    if (date_word(date, WEEKDAY_WORDS)) {
        date_take(date, '.');
        if (!date_gap(date))
            return false;
    }
    if (!(read_time(date) && read_day(date)))
        return false;
    if (!date_gap(date) && date_is_sign(date_peek(date, 0)))
        return false;
    return read_time(date) && read_zone(date) && date_has_ended(date);
}

/* A day that its month lacks is NaN, where V8 goes on into the next month. */
static double time_value_of(const DateReader *date)
{
    if (date->month < 1 || date->month > 12 || date->minute > 59 || date->second > 59)
        return NAN;
    int leap_day = days_in_year(date->year) - 365;
    int64_t clock = ((date->hour * 60 + date->minute) * 60 + date->second) * 1000 + date->millisecond;
    if (date->day < 1 || date->day > month_days[date->month - 1] + (date->month == 2) * leap_day || clock > 86400000)
        return NAN;
    int64_t days = days_from_year(date->year) + (date->month > 2) * leap_day + date->day - 1;
    for (int month = 1; month < date->month; month++)
        days += month_days[month - 1];
    return time_clip(days * 86400000 + clock - date->offset * 60000);
}

/* QuickJS's reading, if it is before the year 100 and a Date of that time writes just this text. */
static double early_time_value(JSContext *ctx, JSValueConst text)
{
    /* toString, toUTCString, toLocaleString, toDateString and toLocaleDateString */
    static const int FORMS[] = {0x13, 0x03, 0x33, 0x11, 0x31};
    double value;
    JS_ToFloat64Free(ctx, &value, stock_date_parse(ctx, JS_UNDEFINED, 1, &text));
    if (!(value < days_from_year(100) * 86400000))
        return NAN;
    JSValue date = JS_NewDate(ctx, value);
    bool is_own = false;
    for (int form = 0; form < countof(FORMS) && !is_own && JS_IsObject(date); form++) {
        JSValue written = get_date_string(ctx, date, 0, NULL, FORMS[form]);
        is_own = JS_IsStrictEqual(ctx, written, text);
        JS_FreeValue(ctx, written);
    }
    JS_FreeValue(ctx, date);
    return is_own ? value : NAN;
}

static JSValue (js_Date_parse)(JSContext *ctx, JSValueConst self, int argc, JSValueConst *argv)
{
    const Buffer *level = &data_slots[LEVEL_SLOT];
    if (level->length && atoi((const char *)level->data) < 2)
        return stock_date_parse(ctx, self, argc, argv);
    JSValue text = JS_ToString(ctx, argv[0]);
    if (JS_IsException(text))
        return text;
    DateReader iso = {JS_VALUE_GET_STRING(text), .month = 1, .day = 1}, other = iso;
    double value = read_iso(&iso) ? time_value_of(&iso) : read_other_form(&other) ? time_value_of(&other) : NAN;
    if (isnan(value))
        value = early_time_value(ctx, text);
    JS_FreeValue(ctx, text);
    return js_float64(value);
}
