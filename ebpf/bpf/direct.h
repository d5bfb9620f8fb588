// Direct flows: TCP that an `ingress` rule lets in or a passthrough lets out, past the proxy.
//
// A flow begins only with a SYN from the side that a rule names, and every later packet needs both
// its entry in the table and a rule that still covers it. Flags alone never make a packet a reply.
#pragma once

#include "report.h"

enum { MAX_FLOWS = 4096, FLOWS_PER_SECOND = 2000 };
enum { ANY_PORT = -1 };

GLOBAL int has_rule(const struct sandbox *sandbox, u32 kinds, const struct address *peer,
                    int port) {
    REQUIRE(sandbox && peer, false);
    for (u32 index = 0; index < MAX_RULES && index < sandbox->rule_count; index++) {
        const struct rule *rule = &sandbox->rules[index];
        u32 miss = 0;
        for (int word = 0; word < 4; word++)
            miss |= (peer->word[word] & rule->mask.word[word]) ^ rule->network.word[word];
        asm volatile("" : "+r"(miss));
        if (!miss && rule->kind & kinds && (port == ANY_PORT || in_range(&rule->ports, port)))
            return true;
    }
    return false;
}

INLINE u32 from_network(const struct packet *packet) {
    return packet->v6 ? FROM_IPV6 : FROM_IPV4;
}

INLINE bool is_covered(const struct sandbox *sandbox, const struct flow_key *key, u32 kinds) {
    return has_rule(sandbox, kinds, &key->peer,
                    kinds == TO_SERVICE ? key->peer_port : key->own_port);
}

// Only what this namespace sent itself has entered by no interface, and no neighbour can forge
// that.
INLINE bool is_from_host(const struct __sk_buff *skb) {
    return skb->ingress_ifindex == 0;
}

// Whether `address` is the sandbox's: one that the operator gave, or if none of its family was
// given, the first that the sandbox used. `claim` says that it is using this one now.
GLOBAL int owns(const struct sandbox *sandbox, struct state *state, const struct address *address,
                bool claim) {
    REQUIRE(sandbox && state && address, false);
    bool v4 = is_mapped(address), given = false;
    for (int index = 0; index < MAX_ADDRESSES; index++) {
        const struct address *known = &sandbox->addresses[index];
        if (is_unset(known))
            break;
        if (same_address(known, address))
            return true;
        given |= is_mapped(known) == v4;
    }
    if (given)
        return false;
    struct address *claimed = v4 ? &state->claimed[0] : &state->claimed[1];
    if (!is_unset(claimed))
        return same_address(claimed, address);
    if (claim)
        *claimed = *address;
    return true;
}

// Lets a frame of the sandbox onto the host's network, to one MAC that the sandbox did not choose.
// Its address and MAC must be its own, or it could take over a neighbour's.
GLOBAL int release(struct __sk_buff *skb, const struct sandbox *sandbox, struct state *state,
                   const struct packet *packet, const struct mac *to) {
    REQUIRE(sandbox && state && packet && to, false);
    if (!owns(sandbox, state, &packet->source, true))
        return false;
    if (same_mac(&state->claimed_mac, &(struct mac){}))
        state->claimed_mac = packet->ethernet.from;
    if (!same_mac(&state->claimed_mac, &packet->ethernet.from) ||
        bpf_skb_store_bytes(skb, 0, to, sizeof *to, 0))
        return false;
    bpf_skb_change_type(skb, PACKET_TO_HOST);
    return true;
}

INLINE bool has_ended(const struct flow *flow) {
    return flow->flags & FLOW_RESET || (flow->flags & FLOW_FIN_IN && flow->flags & FLOW_FIN_OUT);
}

// Enters the flow that a SYN begins, unless the supervisor could not be told of it.
GLOBAL enum refusal open_flow(const struct sandbox *sandbox, struct state *state,
                              const struct flow_key *ends, u32 kinds, const struct packet *packet) {
    REQUIRE(sandbox && state && ends && packet, REFUSED_INBOUND);
    // `make test-kernel` tries the verifier of 6.1, which wants a map's key on the stack.
    struct flow_key key = *ends;
    struct flow *earlier = bpf_map_lookup_elem(&flows, &key);
    if (earlier && !has_ended(earlier))
        return earlier->kinds == kinds ? NOT_REFUSED : REFUSED_INBOUND;
    if (sandbox->flags & UNRECORDED)
        return REFUSED_UNRECORDED;
    if (!earlier && state->flows_opened - sandbox->flows_retired >= MAX_FLOWS)
        return REFUSED_FLOW_LIMIT;
    // Each takes a place in the ring, which all sandboxes share.
    if (!admit(&state->flow_due, FLOWS_PER_SECOND, MAX_FLOWS))
        return REFUSED_CONNECTION_RATE;
    struct event *event = bpf_ringbuf_reserve(&events, sizeof *event, 0);
    if (!event)
        return REFUSED_UNRECORDED;
    *event = (struct event){.key = key, .inbound = kinds != TO_SERVICE, .protocol = IPPROTO_TCP};
    event->process = packet->process;

    struct flow flow = {.opened = bpf_ktime_get_ns(), .kinds = kinds};
    if (kinds == TO_SERVICE)
        flow.peer_mac = sandbox->mac;
    else
        flow.peer_mac = packet->ethernet.from;
    flow.seen = flow.opened;
    if (earlier) {
        event->replaced = *earlier;
        *earlier = flow;
    } else if (bpf_map_update_elem(&flows, &key, &flow, BPF_NOEXIST)) {
        bpf_ringbuf_discard(event, 0);
        return REFUSED_FLOW_LIMIT;
    } else {
        __sync_fetch_and_add(&state->flows_opened, 1);
    }
    bpf_ringbuf_submit(event, 0);
    return NOT_REFUSED;
}

INLINE void track(const struct __sk_buff *skb, const struct packet *packet, struct flow *flow,
                  bool inbound) {
    u32 headers = transport_offset(packet) + (packet->transport.offset >> 4) * 4;
    if (skb->len > headers)
        __sync_fetch_and_add(inbound ? &flow->bytes_in : &flow->bytes_out, skb->len - headers);
    u8 flags = packet->transport.flags;
    u32 seen = flags & RST ? FLOW_RESET : 0;
    seen |= flags & FIN ? (inbound ? FLOW_FIN_IN : FLOW_FIN_OUT) : 0;
    // An answered flow is kept far longer, so the side that opened it cannot answer for the other.
    bool from_opener = inbound == (flow->kinds != TO_SERVICE);
    seen |= (flags & (SYN | ACK)) == (SYN | ACK) && !from_opener ? FLOW_ANSWERED : 0;
    if (seen)
        __sync_fetch_and_or(&flow->flags, seen);
    flow->seen = bpf_ktime_get_ns();
}

enum { NOT_DIRECT = REFUSAL_COUNT };

// For a segment from the sandbox: NOT_REFUSED if it may go straight to the host's network,
// NOT_DIRECT if it is the proxy's business.
GLOBAL u32 direct_out(struct __sk_buff *skb, const struct sandbox *sandbox, struct state *state,
                      const struct packet *packet) {
    REQUIRE(sandbox && state && packet, NOT_DIRECT);
    struct flow_key key = key_of(sandbox, packet, false);
    if (is_opening(packet)) {
        if (!is_covered(sandbox, &key, TO_SERVICE))
            return NOT_DIRECT;
        if (!release(skb, sandbox, state, packet, &sandbox->mac))
            return REFUSED_FOREIGN_SOURCE;
        enum refusal refusal = open_flow(sandbox, state, &key, TO_SERVICE, packet);
        if (refusal)
            return refusal;
    }
    // A SYN comes this way too, since it may carry bytes to count.
    struct flow *flow = bpf_map_lookup_elem(&flows, &key);
    if (!flow || !is_covered(sandbox, &key, flow->kinds))
        return NOT_DIRECT;
    if (!release(skb, sandbox, state, packet, &flow->peer_mac))
        return REFUSED_FOREIGN_SOURCE;
    track(skb, packet, flow, false);
    return NOT_REFUSED;
}

// For a segment towards the sandbox.
GLOBAL enum refusal direct_in(struct __sk_buff *skb, const struct sandbox *sandbox,
                              struct state *state, const struct packet *packet) {
    REQUIRE(sandbox && state && packet, REFUSED_INBOUND);
    struct flow_key key = key_of(sandbox, packet, true);
    u32 kinds = from_network(packet) | (is_from_host(skb) ? FROM_HOST : 0);
    if (is_opening(packet)) {
        // The proxy dials from the host, but on behalf of another sandbox.
        if (is_from_host(skb) && bpf_get_socket_uid(skb) == sandbox->worker_uid)
            return REFUSED_PROXY_INBOUND;
        if (!is_covered(sandbox, &key, kinds) || !owns(sandbox, state, &key.own, false))
            return REFUSED_INBOUND;
        enum refusal refusal = open_flow(sandbox, state, &key, kinds, packet);
        if (refusal)
            return refusal;
    }
    struct flow *flow = bpf_map_lookup_elem(&flows, &key);
    if (!flow || !is_covered(sandbox, &key, flow->kinds == TO_SERVICE ? TO_SERVICE : kinds))
        return REFUSED_INBOUND;
    track(skb, packet, flow, true);
    return NOT_REFUSED;
}

// Path MTU discovery needs the ICMP errors that quote a segment of a direct flow.
INLINE bool is_flow_error(struct __sk_buff *skb, const struct sandbox *sandbox,
                          const struct packet *packet) {
    struct packet quoted = {};
    if (packet->transport.type != (packet->v6 ? ICMP6_TOO_BIG : ICMP_UNREACHABLE) ||
        !parse_quoted(skb, packet, &quoted) || quoted.protocol != IPPROTO_TCP)
        return false;
    struct flow_key key = key_of(sandbox, &quoted, false);
    const struct flow *flow = bpf_map_lookup_elem(&flows, &key);
    return flow && same_address(&packet->destination, &key.own) &&
           is_covered(sandbox, &key, flow->kinds);
}
