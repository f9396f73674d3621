/* What the worker reads and writes in the guest's memory. toolweave_sandbox/wire.py holds the same numbers. */

typedef enum { EVENT_SETTINGS = 1, EVENT_DATA, EVENT_CLOCK, EVENT_SCRIPT, EVENT_ANSWER, EVENT_REJECTION } Event;
typedef enum { WAITING, RETURNED, THREW, OVER_MEMORY, OVER_REQUESTS, OVER_TRANSFER, OVER_OUTPUT } State;

typedef enum { FRAME_REQUEST = 22, FRAME_UNREADABLE } Notice;

typedef struct __attribute__((packed)) {
    uint8_t kind;
    uint32_t id, length;
} Frame;

typedef struct __attribute__((packed)) {
    uint8_t seed[32];
    uint32_t memory, open_requests;
    uint64_t transfer;
} Settings;

static Settings settings;

/* The one way to the host in the middle of a step. ASK sends a blob's name and gives its size, and TAKE copies it here.
 * The module imports nothing, so this stands in the table of functions, where the worker replaces it if the run has
 * blobs to fetch. */
enum { FETCH_ASK, FETCH_TAKE, NO_BLOB = -1 };
static uint32_t fetch_nothing(uint32_t phase, uint8_t *bytes, uint32_t length) { return NO_BLOB; }

static struct {
    uint32_t state;
    const uint32_t *peak_memory;
    Buffer inbox;       /* event frames */
    Buffer output;      /* a JSON line for each item; its length only ever covers whole lines */
    Buffer requests;    /* request frames */
    Buffer value;       /* JSON, once the script has returned */
    Buffer report;      /* JSON: the error, the store's writes and what else the ending has to say */
    Buffer attachments; /* a Buffer for each large value that the script stored */
    uint32_t (*volatile fetch)(uint32_t phase, uint8_t *bytes, uint32_t length);
} mailbox = {.peak_memory = &heap.peak, .fetch = fetch_nothing};

/* Most batches fit here, which spares the worker a call to `reserve`. */
static uint8_t standing_inbox[(256 << 10) + 1];

static void reset_inbox(void)
{
    if (mailbox.inbox.data != standing_inbox)
        free(mailbox.inbox.data);
    mailbox.inbox = (Buffer){standing_inbox, 0, sizeof standing_inbox - 1};
}

EXPORT("mailbox") void *mailbox_address(void) { return &mailbox; }

/* Make the inbox hold `inbox.length` bytes, for one step. */
EXPORT("reserve") void reserve_inbox(void)
{
    uint8_t *data = malloc(mailbox.inbox.length + 1);
    if (!data) {
        JS_RunGC(runtime);
        data = malloc(mailbox.inbox.length + 1);
    }
    if (data)
        mailbox.inbox = (Buffer){data, mailbox.inbox.length, mailbox.inbox.length};
    else
        mailbox.state = OVER_MEMORY;
}
