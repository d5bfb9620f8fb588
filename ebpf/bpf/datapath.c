// The datapath. No packet of a sandbox reaches the host's network, direct flows aside: it is handed
// to the gateway namespace, answered here, or dropped.
//
// `from_sandbox`, `to_sandbox` and `from_gateway` are reached through the entry program on each
// interface (`src/entry.rs`), which leaves the sandbox's id in `cb[0]`.

#include "alias.h"
#include "connect_filter.h"
#include "neighbour.h"
#include "process.h"

// The proxy's UDP sockets are shared, so no sandbox may fill them.
enum { QUERIES_PER_SECOND = 2000, DATAGRAMS_PER_SECOND = 20000, DATAGRAM_BURST = 2000 };

INLINE bool is_udp_open(const struct sandbox *sandbox, u16 port) {
    for (int index = 0; index < MAX_UDP_RANGES && sandbox->udp[index].last; index++)
        if (in_range(&sandbox->udp[index], port))
            return true;
    return false;
}

// Why a well-formed unicast packet may go no further, if it may not.
GLOBAL enum refusal screen(const struct sandbox *sandbox, struct state *state,
                           const struct packet *packet) {
    REQUIRE(sandbox && state && packet, REFUSED_MALFORMED);
    if (sandbox->flags & QUARANTINED)
        return REFUSED_QUARANTINE;
    if (is_icmp(packet))
        return REFUSED_ICMP;
    if (is_reserved(packet))
        return REFUSED_RESERVED;
    if (packet->protocol == IPPROTO_TCP) {
        u32 rate = sandbox->connections_per_second;
        if (is_opening(packet) && !admit(&state->connection_due, rate, rate))
            return REFUSED_CONNECTION_RATE;
        return NOT_REFUSED;
    }
    u16 port = swap16(packet->transport.destination_port);
    if (port == DNS_PORT)
        return admit(&state->query_due, QUERIES_PER_SECOND, DATAGRAM_BURST) ? NOT_REFUSED
                                                                            : REFUSED_QUERY_RATE;
    if (!is_udp_open(sandbox, port))
        return REFUSED_UDP;
    return admit(&state->datagram_due, DATAGRAMS_PER_SECOND, DATAGRAM_BURST)
               ? NOT_REFUSED
               : REFUSED_DATAGRAM_RATE;
}

// The proxy would complete a handshake that the host cannot, and the client would not try IPv4.
INLINE bool lacks_route(const struct sandbox *sandbox, const struct packet *packet) {
    return packet->v6 && sandbox->flags & NO_IPV6 && is_opening(packet) &&
           packet->transport.destination_port != swap16(DNS_PORT);
}

INLINE int to_gateway(struct __sk_buff *skb, const struct sandbox *sandbox, struct state *state,
                      const struct packet *packet) {
    struct address source = alias(sandbox->id, source_slot(state, packet), packet->v6);
    if (rewrite(skb, packet, SOURCE, &source))
        return DROP;
    skb->mark = packet->process;
    bpf_skb_change_type(skb, PACKET_TO_HOST);
    return bpf_redirect_peer(sandbox->gateway_veth, 0);
}

SEC("classifier")
int from_sandbox(struct __sk_buff *skb) {
    u32 id = skb->cb[0];
    const struct sandbox *sandbox = bpf_map_lookup_elem(&sandboxes, &id);
    struct state *state = bpf_map_lookup_elem(&states, &id);
    if (!sandbox || !state)
        return DROP;

    struct packet packet = {};
    u32 refusal = parse(skb, &packet);
    if (is_arp(&packet, refusal))
        return arp_from_sandbox(skb, sandbox, state, &packet);
    if (is_housekeeping(&packet))
        return DROP;
    if (!refusal && is_icmp6(&packet, ICMP6_SOLICITATION))
        return solicitation_from_sandbox(skb, sandbox, &packet);
    if (!refusal && is_icmp6(&packet, ICMP6_ADVERTISEMENT))
        return advertisement_from_sandbox(skb, sandbox, state, &packet);
    if (!refusal && is_multicast(&packet))
        refusal = REFUSED_MULTICAST;
    if (refusal) {
        packet.process = process_number(skb, sandbox);
        return report(sandbox, state, &packet, refusal, false);
    }

    refusal = screen(sandbox, state, &packet);
    // A connection is named by its SYN, so its other segments cost nothing.
    if (refusal || packet.protocol != IPPROTO_TCP || is_opening(&packet))
        packet.process = process_number(skb, sandbox);
    if (!refusal && sandbox->rule_count && packet.protocol == IPPROTO_TCP) {
        u32 direct = direct_out(skb, sandbox, state, &packet);
        if (direct == NOT_REFUSED)
            return CONTINUE;
        refusal = direct == NOT_DIRECT ? NOT_REFUSED : direct;
    }
    if (!refusal && lacks_route(sandbox, &packet))
        refusal = REFUSED_NO_IPV6;
    if (!refusal)
        return to_gateway(skb, sandbox, state, &packet);

    report(sandbox, state, &packet, refusal, false);
    // Silence makes a UDP client slow down and retry, where an error would make it give up.
    if (refusal == REFUSED_QUERY_RATE || refusal == REFUSED_DATAGRAM_RATE)
        return DROP;
    return reject(skb, sandbox, &packet);
}

SEC("classifier")
int to_sandbox(struct __sk_buff *skb) {
    u32 id = skb->cb[0];
    const struct sandbox *sandbox = bpf_map_lookup_elem(&sandboxes, &id);
    struct state *state = bpf_map_lookup_elem(&states, &id);
    if (!sandbox || !state)
        return DROP;
    // Only our own redirects come from the gateway veth, or back from the interface itself.
    if (skb->ingress_ifindex == sandbox->gateway_veth || skb->ingress_ifindex == sandbox->ifindex)
        return CONTINUE;

    struct packet packet = {};
    enum refusal refusal = parse(skb, &packet);
    if (is_arp(&packet, refusal) || (!refusal && is_icmp6(&packet, ICMP6_SOLICITATION)))
        return sandbox->flags & QUARANTINED ? DROP
                                            : question_to_sandbox(skb, sandbox, state, &packet);
    // A bridge's broadcasts are not attempts on this sandbox.
    if (packet.ethernet.to.half[0] & 1)
        return DROP;

    if (sandbox->flags & QUARANTINED)
        refusal = REFUSED_QUARANTINE;
    else if (!refusal && packet.protocol == IPPROTO_TCP)
        refusal = direct_in(skb, sandbox, state, &packet);
    else if (refusal || !is_icmp(&packet) || !is_flow_error(skb, sandbox, &packet))
        refusal = REFUSED_INBOUND;
    return refusal ? report(sandbox, state, &packet, refusal, true) : CONTINUE;
}

// An ICMP error quotes the sandbox's packet as the gateway saw it: from the alias.
INLINE long rewrite_quoted(struct __sk_buff *skb, const struct packet *error,
                           const struct address *to) {
    u32 offset = transport_offset(error) + ICMP_SIZE + address_offset(error, SOURCE);
    u32 change = bpf_csum_diff(&error->destination, sizeof *to, to, sizeof *to, 0);
    if (store_address(skb, offset, error->v6, to))
        return -1;
    if (error->v6)
        return bpf_l4_csum_replace(skb, checksum_offset(error), 0, change, 0);
    // Fixing the quoted header's own checksum leaves the outer sum as it was.
    offset = transport_offset(error) + ICMP_SIZE + offsetof(struct iphdr, check);
    return bpf_l3_csum_replace(skb, offset, 0, change, 0);
}

// A fragment of a UDP reply, which the proxy alone makes. Only the first holds the UDP header.
INLINE long rewrite_fragment(struct __sk_buff *skb, const struct packet *packet,
                             const struct address *to) {
    enum { FRAGMENT_HEADER_SIZE = 8, UDP_CHECKSUM = 6 };
    u32 field = ETH_HLEN + (packet->v6 ? IPV6_SIZE + 2 : offsetof(struct iphdr, frag_off));
    u32 change = bpf_csum_diff(&packet->destination, sizeof *to, to, sizeof *to, 0);
    u16 place;
    if (bpf_skb_load_bytes(skb, field, &place, sizeof place) ||
        store_address(skb, ETH_HLEN + address_offset(packet, DESTINATION), packet->v6, to))
        return -1;
    if (!packet->v6 &&
        bpf_l3_csum_replace(skb, ETH_HLEN + offsetof(struct iphdr, check), 0, change, 0))
        return -1;
    if (swap16(place) & (packet->v6 ? 0xfff8 : 0x1fff))
        return 0;
    u32 udp = transport_offset(packet) + (packet->v6 ? FRAGMENT_HEADER_SIZE : 0);
    return bpf_l4_csum_replace(skb, udp + UDP_CHECKSUM, 0, change,
                               BPF_F_PSEUDO_HDR | BPF_F_MARK_MANGLED_0);
}

// On the ingress of each gateway veth: the proxy's replies, and its connections to sandboxes.
SEC("classifier")
int from_gateway(struct __sk_buff *skb) {
    struct packet packet = {};
    u32 refusal = parse(skb, &packet);
    bool is_fragment = refusal == REFUSED_FRAGMENT && (packet.v6 || packet.protocol == IPPROTO_UDP);
    if (refusal && !is_fragment)
        return DROP;
    u32 id = id_of(&packet.destination), slot = slot_of(&packet.destination);
    struct address expected = alias(id, slot, packet.v6);
    const struct sandbox *sandbox = bpf_map_lookup_elem(&sandboxes, &id);
    const struct state *state = bpf_map_lookup_elem(&states, &id);
    // An ifindex means something only in the namespace of the sandbox's own gateway veth.
    if (!sandbox || !state || sandbox->gateway_veth != skb->ifindex ||
        !same_address(&expected, &packet.destination))
        return DROP;
    if (sandbox->flags & QUARANTINED &&
        !(packet.protocol == IPPROTO_TCP && packet.transport.flags & RST))
        return DROP;

    struct station source = state->sources[slot];
    if (slot == 0 && !packet.v6 && is_opening(&packet) && is_unset(&source.address))
        return ask_for_mac(skb, sandbox, &packet);
    // The slot was never handed out, or is one of the other family's.
    if (is_unset(&source.address) || slot / SOURCES_PER_FAMILY != packet.v6)
        return DROP;
    if (is_icmp(&packet) &&
        (packet.transport.type != (packet.v6 ? ICMP6_UNREACHABLE : ICMP_UNREACHABLE) ||
         rewrite_quoted(skb, &packet, &source.address)))
        return DROP;
    if (is_fragment ? rewrite_fragment(skb, &packet, &source.address)
                    : rewrite(skb, &packet, DESTINATION, &source.address))
        return DROP;
    return deliver(skb, sandbox, &source.mac);
}

// Replaces a sandbox's ingress entry program when the daemon stops, and so has its name. It refuses
// lookups, since a resolver waits five seconds before it asks again. The rest is dropped: TCP soon
// tries again by itself, and then finds the next daemon.
SEC("classifier")
int outgate_latch(struct __sk_buff *skb) {
    struct packet packet = {};
    if (parse(skb, &packet) || is_multicast(&packet) || packet.protocol != IPPROTO_UDP ||
        packet.transport.destination_port != swap16(DNS_PORT))
        return DROP;
    struct mac macs[2] = {packet.ethernet.from, packet.ethernet.to};
    if (!make_unreachable(skb, &packet) || bpf_skb_store_bytes(skb, 0, macs, sizeof macs, 0))
        return DROP;
    return bpf_redirect(skb->ifindex, 0);
}

// In the gateway namespace, where every address is local: one listener takes every port.
SEC("sk_lookup")
int steer(struct bpf_sk_lookup *lookup) {
    bool udp = lookup->protocol == IPPROTO_UDP;
    // The resolver's UDP sockets are bound to their port in the ordinary way.
    if (udp && lookup->local_port == DNS_PORT)
        return SK_PASS;
    enum { FAMILY_IPV6 = 10 };
    u32 index = (udp ? UDP_V4 : TCP_V4) + (lookup->family == FAMILY_IPV6);
    struct bpf_sock *listener = bpf_map_lookup_elem(&listeners, &index);
    if (!listener)
        return SK_DROP;
    long failed = bpf_sk_assign(lookup, listener, 0);
    bpf_sk_release(listener);
    return failed ? SK_DROP : SK_PASS;
}

char LICENSE[] SEC("license") = "MIT OR Apache-2.0";
