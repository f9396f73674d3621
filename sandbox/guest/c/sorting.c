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
    if (count > 16 && js_array_cmp_generic(right - 1, right, state) <= 0)
        return;
    memcpy(spare, slots, half * sizeof *slots);
    /* The earlier item is passed first, so that `(a, b) => a > b` sorts, as it does on Pi. */
    while (left < spare + half)
        *slots++ = right < end && js_array_cmp_generic(left, right, state) > 0 ? *right++ : *left++;
}

static void sort_any(void *items, size_t count, size_t size, Comparison *compare, void *state)
{
    uint32_t failures = heap.failures;
    ValueSlot *spare = compare == js_array_cmp_generic ? malloc(count / 2 * size) : NULL;
    heap.failures = failures;   /* the sort does without, so the script has not run out of memory */
    if (spare)
        merge_sort(items, count, spare, state);
    else
        (rqsort)(items, count, size, compare, state);
    free(spare);
}
