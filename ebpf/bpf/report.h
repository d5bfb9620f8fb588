// Rate limits, and telling the supervisor what was refused.
#pragma once

#include "packet.h"

#define SECOND 1000000000ull

// A sandbox's share of the event ring. Refusals past it are only counted.
enum { EVENTS_PER_SECOND = 8, EVENT_BURST = 32 };

// A token bucket kept as the time at which it is full again. Two CPUs may both take the last
// token, which a limit against floods can bear.
INLINE bool admit(u64 *due, u32 per_second, u32 burst) {
    u64 now = bpf_ktime_get_ns();
    u64 interval = SECOND / per_second;
    u64 start = *due > now ? *due : now;
    if (start - now > interval * (burst - 1))
        return false;
    *due = start + interval;
    return true;
}

// Ports are in the host's byte order.
INLINE struct flow_key key_of(const struct sandbox *sandbox, const struct packet *packet,
                              bool inbound) {
    bool ports = packet->protocol == IPPROTO_TCP || packet->protocol == IPPROTO_UDP;
    u16 source = ports ? swap16(packet->transport.source_port) : 0;
    u16 destination = ports ? swap16(packet->transport.destination_port) : 0;
    if (inbound)
        return (struct flow_key){sandbox->id, packet->destination, packet->source, destination,
                                 source};
    return (struct flow_key){sandbox->id, packet->source, packet->destination, source, destination};
}

// Returns DROP.
GLOBAL int report(const struct sandbox *sandbox, struct state *state, const struct packet *packet,
                  enum refusal refusal, u32 inbound) {
    REQUIRE(sandbox && state && packet, DROP);
    struct event *event = NULL;
    if (admit(&state->event_due, EVENTS_PER_SECOND, EVENT_BURST))
        event = bpf_ringbuf_reserve(&events, sizeof *event, 0);
    if (!event) {
        if (refusal < REFUSAL_COUNT)
            __sync_fetch_and_add(&state->unreported[refusal], 1);
        return DROP;
    }
    *event = (struct event){.process = packet->process, .refusal = refusal, .inbound = inbound};
    event->key = key_of(sandbox, packet, inbound);
    event->protocol = is_unset(&event->key.peer) ? swap16(packet->ethernet.type) : packet->protocol;
    bpf_ringbuf_submit(event, 0);
    return DROP;
}
