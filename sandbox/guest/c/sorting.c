/* `Array.prototype.sort`. A comparison may call the script, so a merge sort, which makes the fewest, takes the place
 * of QuickJS's quicksort. On rows that are already in order it makes one for each. */

static void merge_sort(ValueSlot *slots, size_t count, ValueSlot *spare, void *state)
{
    if (count < 2)
        return;
    size_t half = count / 2;
    ValueSlot *left = spare, *right = slots + half, *end = slots + count;
    merge_sort(slots, half, spare, state);
    merge_sort(right, count - half, spare, state);
    if (count > 16 && js_array_cmp_generic(right, right - 1, state) >= 0)
        return;
    memcpy(spare, slots, half * sizeof *slots);
    /* Whatever the comparisons say, each slot is moved once. */
    while (left < spare + half)
        *slots++ = right < end && js_array_cmp_generic(right, left, state) < 0 ? *right++ : *left++;
}

static void sort_any(void *items, size_t count, size_t size, Comparison *compare, void *state)
{
    ValueSlot *spare = compare == js_array_cmp_generic ? malloc(count / 2 * size) : NULL;
    if (spare)
        merge_sort(items, count, spare, state);
    else
        (rqsort)(items, count, size, compare, state);
    free(spare);
}
