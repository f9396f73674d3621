/* The allocator, which also enforces the memory limit.
 *
 * QuickJS packs small objects into 4 KiB arenas itself, so this one sees few and large blocks. It keeps free
 * blocks in bins by size and merges neighbours, so memory freed in small pieces can be used again in large ones. */

#define WASM_PAGE 65536u
/* Memory grows by whole huge pages, which cost one fault where small ones cost 512. */
#define GROWTH (2u << 20)
/* Lets QuickJS build its "out of memory" error. */
#define ERROR_RESERVE (64u << 10)
/* Vector loads may read this far past the end of a block. */
#define OVERREAD 64u
#define IN_USE 1u
#define BINS_PER_DOUBLING 8

typedef struct Block {
    uint32_t previous_size;
    uint32_t size;                  /* with the header; the low bit is IN_USE */
    struct Block *next, *previous;  /* in its bin, while free */
} Block;

#define HEADER offsetof(Block, next)
#define MIN_BLOCK 32u

extern char __heap_base;

static struct {
    char *base, *top;               /* all above `top` is unused */
    uint32_t last_size;             /* of the block below `top` */
    uint32_t limit, peak, failures;
    uint64_t filled_bins[4];
    Block *bins[32 * BINS_PER_DOUBLING];
} heap = {.limit = 64u << 20};

static inline uint32_t block_size(const Block *block) { return block->size & ~IN_USE; }
static inline Block *block_at(void *start, int32_t offset) { return (Block *)((char *)start + offset); }

static inline uint32_t bin_of(uint32_t size)
{
    uint32_t doubling = 31 - __builtin_clz(size);
    return doubling * BINS_PER_DOUBLING + ((size >> (doubling - 3)) & 7);
}

static void bin_insert(Block *block)
{
    uint32_t bin = bin_of(block->size);
    block->previous = NULL;
    block->next = heap.bins[bin];
    if (block->next)
        block->next->previous = block;
    heap.bins[bin] = block;
    heap.filled_bins[bin / 64] |= 1ull << (bin % 64);
}

static void bin_remove(Block *block)
{
    uint32_t bin = bin_of(block->size);
    if (block->next)
        block->next->previous = block->previous;
    if (block->previous)
        block->previous->next = block->next;
    else if (!(heap.bins[bin] = block->next))
        heap.filled_bins[bin / 64] &= ~(1ull << (bin % 64));
}

static Block *bin_find(uint32_t size)
{
    uint32_t bin = bin_of(size);
    if (heap.bins[bin] && heap.bins[bin]->size >= size)
        return heap.bins[bin];
    for (bin++; bin < countof(heap.bins); bin = (bin | 63) + 1) {
        uint64_t larger = heap.filled_bins[bin / 64] >> (bin % 64);
        if (larger)
            return heap.bins[bin + __builtin_ctzll(larger)];
    }
    return NULL;
}

static void resize_block(Block *block, uint32_t size, uint32_t in_use)
{
    Block *after = block_at(block, size);
    block->size = size | in_use;
    if ((char *)after == heap.top)
        heap.last_size = size;
    else
        after->previous_size = size;
}

/* Reference counts free most garbage, so look for cycles seldom, but always before memory runs out. */
static void schedule_collector(void)
{
    size_t used = runtime->malloc_state.malloc_size, threshold = runtime->malloc_gc_threshold;
    if (threshold == SIZE_MAX)
        return;
    threshold = max_uint32(threshold, heap.limit / 8);
    if (used < heap.limit - heap.limit / 8)
        threshold = min_uint32(threshold, used + (heap.limit - used) / 2);
    runtime->malloc_gc_threshold = threshold;
}

static bool raise_top(uint32_t bytes)
{
    uint64_t extent = (uint64_t)(heap.top - heap.base) + bytes;
    uint64_t end = (uintptr_t)heap.base + extent + OVERREAD;
    uint64_t mapped = (uint64_t)__builtin_wasm_memory_size(0) * WASM_PAGE;
    if (extent > (uint64_t)heap.limit + (runtime && runtime->in_out_of_memory ? ERROR_RESERVE : 0))
        return false;
    if (end > mapped) {
        uint64_t wanted = (end + GROWTH - 1) / GROWTH * GROWTH;
        if (__builtin_wasm_memory_grow(0, (wanted - mapped) / WASM_PAGE) == SIZE_MAX)
            return false;
    }
    heap.top += bytes;
    heap.peak = max_uint32(heap.peak, extent);
    if (runtime)
        schedule_collector();
    return true;
}

static void release_block(Block *block)
{
    uint32_t size = block_size(block);
    Block *before = block_at(block, -block->previous_size), *after = block_at(block, size);
    if (block->previous_size && !(before->size & IN_USE)) {
        bin_remove(before);
        size += before->size;
        block = before;
    }
    if ((char *)after == heap.top) {
        heap.top = (char *)block;
        heap.last_size = block->previous_size;
        return;
    }
    if (!(after->size & IN_USE)) {
        bin_remove(after);
        size += after->size;
    }
    resize_block(block, size, 0);
    bin_insert(block);
}

/* Keep the first `size` bytes of a block and free the rest. */
static void *trim_block(Block *block, uint32_t size)
{
    uint32_t spare = block_size(block) - size;
    block->size |= IN_USE;
    if (spare >= MIN_BLOCK) {
        Block *rest = block_at(block, size);
        resize_block(block, size, IN_USE);
        resize_block(rest, spare, IN_USE);
        release_block(rest);
    }
    return (char *)block + HEADER;
}

static inline uint32_t size_with_header(size_t bytes)
{
    /* Arenas differ a little in size. Made equal, any of them fits the hole that another left. */
    if (bytes > 3584 && bytes <= JS_ARENA_SIZE)
        bytes = JS_ARENA_SIZE;
    return bytes > INT32_MAX ? INT32_MAX - 7 : max_uint32((bytes + HEADER + 7) & ~7u, MIN_BLOCK);
}

void *malloc(size_t bytes)
{
    uint32_t size = size_with_header(bytes);
    Block *block = bin_find(size);
    if (block) {
        bin_remove(block);
        return trim_block(block, size);
    }
    if (!heap.base)
        heap.base = heap.top = &__heap_base;
    block = (Block *)heap.top;
    if (bytes > INT32_MAX - 16 || !raise_top(size)) {
        heap.failures++;
        return NULL;
    }
    block->previous_size = heap.last_size;
    resize_block(block, size, IN_USE);
    return (char *)block + HEADER;
}

void free(void *memory)
{
    if (memory)
        release_block(block_at(memory, -HEADER));
}

size_t malloc_usable_size(void *memory)
{
    return memory ? block_size(block_at(memory, -HEADER)) - HEADER : 0;
}

void *calloc(size_t count, size_t each)
{
    size_t bytes;
    void *memory = malloc(__builtin_mul_overflow(count, each, &bytes) ? SIZE_MAX : bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

void *realloc(void *memory, size_t bytes)
{
    if (!memory)
        return malloc(bytes);
    Block *block = block_at(memory, -HEADER);
    uint32_t size = size_with_header(bytes), held = block_size(block);
    Block *after = block_at(block, held);
    if (size <= held)
        return trim_block(block, size);
    if ((char *)after == heap.top) {
        if (raise_top(size - held)) {
            resize_block(block, size, IN_USE);
            return memory;
        }
    } else if (!(after->size & IN_USE) && held + after->size >= size) {
        bin_remove(after);
        resize_block(block, held + after->size, IN_USE);
        return trim_block(block, size);
    }
    void *moved = malloc(bytes);
    if (moved) {
        memcpy(moved, memory, held - HEADER);
        free(memory);
    }
    return moved;
}
