// Aliases: the addresses by which the gateway knows a sandbox, whatever it calls itself.
//
// The low 28 bits hold the sandbox's id and one of 16 slots, which remembers the real source.
// They follow 240.0.0.0/4 in IPv4 and 100::f000:0/100 in IPv6; neither is ever a destination.
#pragma once

#include "packet.h"

#define ALIAS_PREFIX 0xf0000000u
#define ALIAS_PREFIX_V6 0x01000000u

INLINE struct address alias(u32 id, u32 slot, bool v6) {
    u32 low = swap32(ALIAS_PREFIX | id << 4 | slot);
    return v6 ? (struct address){{swap32(ALIAS_PREFIX_V6), 0, 0, low}} : mapped(low);
}

INLINE u32 id_of(const struct address *alias) {
    return (swap32(alias->word[3]) & ~ALIAS_PREFIX) >> 4;
}

INLINE u32 slot_of(const struct address *alias) {
    return swap32(alias->word[3]) & 0xf;
}

// Destinations that the gateway's stack would swallow in silence.
INLINE bool is_reserved(const struct packet *packet) {
    if (packet->v6)
        return packet->destination.word[0] == 0 ||
               packet->destination.word[0] == swap32(ALIAS_PREFIX_V6);
    u8 first = packet->destination.word[3];
    return first == 0 || first == 127 || first >= 240;
}

// The slot for the packet's source. A sandbox that uses more addresses than it has slots evicts
// its own oldest, and so can harm only itself.
GLOBAL u32 source_slot(struct state *state, const struct packet *packet) {
    REQUIRE(state && packet, 0);
    u32 first = packet->v6 ? SOURCES_PER_FAMILY : 0;
    struct station *sources = packet->v6 ? &state->sources[SOURCES_PER_FAMILY] : state->sources;
    volatile u32 *next = packet->v6 ? &state->next_source[1] : &state->next_source[0];
    // Read before the search, so that two CPUs which meet one new address give it the same slot.
    u32 vacant = *next % SOURCES_PER_FAMILY, slot = 0;
    while (slot < SOURCES_PER_FAMILY && !same_address(&sources[slot].address, &packet->source))
        slot++;
    if (slot == SOURCES_PER_FAMILY) {
        slot = vacant;
        sources[slot].address = packet->source;
        asm volatile("" ::: "memory");
        *next = vacant + 1;
    }
    if (!same_mac(&sources[slot].mac, &packet->ethernet.from))
        sources[slot].mac = packet->ethernet.from;
    return first + slot;
}
