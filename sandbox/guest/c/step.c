/* One step: apply a batch of events, and leave requests, output and perhaps an outcome in the mailbox. */

/* The promise of the prelude's `start`, which rejects if the script cannot be launched. */
static JSValue start_promise;
static bool started;

static bool has_settled(JSValueConst promise) { return JS_PromiseState(context, promise) != JS_PROMISE_PENDING; }

/* Run jobs until the script ends or has to wait. Jobs left after its end never run. */
static State drain_jobs(void)
{
    JSContext *unused;
    while (!(launched && has_settled(script_promise))) {
        int ran = JS_ExecutePendingJob(runtime, &unused);
        if (ran < 0)
            return end_by_throwing(JS_GetException(context));
        if (ran)
            continue;
        if (launched || !has_settled(start_promise))
            return WAITING;
        script_promise = start_promise;
        launched = true;
    }
    JSValue result = JS_PromiseResult(context, script_promise);
    if (JS_PromiseState(context, script_promise) != JS_PROMISE_REJECTED)
        return end_by_returning(JS_IsPromise(script_promise) ? result : script_promise);
    track_rejection(context, script_promise, result, true, NULL);
    return end_by_throwing(result);
}

static State start_script(const char *source, uint32_t length)
{
    JSValue text = JS_NewStringLen(context, source, length);
    start_promise = JS_IsException(text) ? text : JS_Call(context, start, JS_UNDEFINED, 1, vc(&text));
    JS_FreeValue(context, text);
    started = true;
    return JS_IsException(start_promise) ? end_by_throwing(JS_GetException(context)) : drain_jobs();
}

static State apply_event(const Frame *frame, const char *payload)
{
    switch (frame->kind) {
    case EVENT_SETTINGS:
        memcpy(&settings, payload, sizeof settings);
        memcpy(&context->random_state, settings.seed, sizeof context->random_state);
        context->random_state |= 1;     /* the generator sticks at zero */
        heap.limit = settings.memory;
        schedule_collector();
        return heap.peak > heap.limit ? OVER_MEMORY : WAITING;
    case EVENT_DATA:
        return buffer_append(&data_slots[frame->id % countof(data_slots)], payload, frame->length + 1)
            ? WAITING : OVER_MEMORY;
    case EVENT_CLOCK:
        memcpy(&clock_ms, payload, sizeof clock_ms);
        if (!started)
            context->time_origin = js__now_ms();
        return WAITING;
    case EVENT_SCRIPT:
        return start_script(payload, frame->length);
    default:
        receive_answer(frame, payload);
        return drain_jobs();
    }
}

static State end_stalled(void)
{
    /* Running out of memory inside an `await` can lose the job that would have gone on. */
    if (heap.failures)
        return OVER_MEMORY;
    JS_ThrowPlainError(context, "The script waits for a promise that nothing can settle: no tool call is pending");
    return end_by_throwing(JS_GetException(context));
}

static void empty_outbox(Buffer *box)
{
    box->length = 0;
    if (box->capacity > sizeof standing_inbox)
        buffer_free(box);
}

EXPORT("step") void step(void)
{
    State state = WAITING;
    empty_outbox(&mailbox.output);
    empty_outbox(&mailbox.requests);
    for (uint32_t offset = 0; state == WAITING && offset < mailbox.inbox.length;) {
        Frame frame;
        memcpy(&frame, mailbox.inbox.data + offset, sizeof frame);
        char *payload = (char *)mailbox.inbox.data + offset + sizeof frame;
        char next = payload[frame.length];
        payload[frame.length] = 0;
        state = apply_event(&frame, payload);
        payload[frame.length] = next;
        offset += sizeof frame + frame.length;
    }
    reset_inbox();
    mailbox.state = state == WAITING && started && !requests.open ? end_stalled() : state;
}
