// Packets that we send to the sandbox ourselves, each made by rewriting the one that it answers.
#pragma once

#include "packet.h"

// Hands the frame to the sandbox, as if from its one neighbour.
GLOBAL int deliver(struct __sk_buff *skb, const struct sandbox *sandbox, const struct mac *to) {
    REQUIRE(sandbox && to, DROP);
    struct mac macs[2] = {*to, sandbox->mac};
    if (bpf_skb_store_bytes(skb, 0, macs, sizeof macs, 0))
        return DROP;
    // Towards a tap, `bpf_redirect_peer` drops silently.
    if (!(sandbox->flags & HAS_PEER))
        return bpf_redirect(sandbox->ifindex, 0);
    bpf_skb_change_type(skb, PACKET_TO_HOST);
    return bpf_redirect_peer(sandbox->ifindex, 0);
}

// Replaces all that follows the Ethernet header. Returns false if it cannot.
INLINE bool set_content(struct __sk_buff *skb, const void *content, u32 size) {
    return !bpf_skb_change_tail(skb, ETH_HLEN + size, 0) &&
           !bpf_skb_store_bytes(skb, ETH_HLEN, content, size, 0);
}

// Sends the frame back with this content.
INLINE int send_back(struct __sk_buff *skb, const struct sandbox *sandbox,
                     const struct packet *packet, const void *content, u32 size) {
    return set_content(skb, content, size) ? deliver(skb, sandbox, &packet->ethernet.from) : DROP;
}

struct icmp {
    u8 type, code;
    u16 checksum;
    u32 rest;
};

// Completes an IPv6 header and the checksum of the ICMPv6 message of `size` bytes behind it.
INLINE void seal_icmp6(struct ipv6hdr *ip, struct icmp *icmp, const struct address *from,
                       const struct address *to, u16 size) {
    *ip = (struct ipv6hdr){
        .version = 6, .payload_len = swap16(size), .nexthdr = IPPROTO_ICMPV6, .hop_limit = 255};
    copy(&ip->saddr, from, sizeof *from);
    copy(&ip->daddr, to, sizeof *to);
    u32 rest_of_pseudo_header = swap16(size) + swap16(IPPROTO_ICMPV6);
    icmp->checksum = fold(bpf_csum_diff(NULL, 0, &ip->saddr, 32 + size, rest_of_pseudo_header));
}

// "Port unreachable" for UDP, which makes QUIC fall back at once; "prohibited" for the rest.
INLINE bool make_unreachable(struct __sk_buff *skb, const struct packet *packet) {
    bool port = packet->protocol == IPPROTO_UDP;
    if (packet->v6) {
        struct {
            struct ipv6hdr ip;
            struct icmp icmp;
            u8 quoted[IPV6_SIZE + 8];
        } error = {.icmp = {.type = ICMP6_UNREACHABLE, .code = port ? 4 : 1}};
        if (bpf_skb_load_bytes(skb, ETH_HLEN, error.quoted, sizeof error.quoted))
            return false;
        seal_icmp6(&error.ip, &error.icmp, &packet->destination, &packet->source,
                   sizeof error - IPV6_SIZE);
        return set_content(skb, &error, sizeof error);
    }
    struct {
        struct iphdr ip;
        struct icmp icmp;
        u8 quoted[IPV4_SIZE + 8];
    } error = {
        .ip = {.version = 4,
               .ihl = 5,
               .tot_len = swap16(sizeof error),
               .frag_off = swap16(DONT_FRAGMENT),
               .ttl = 64,
               .protocol = IPPROTO_ICMP,
               .saddr = packet->destination.word[3],
               .daddr = packet->source.word[3]},
        .icmp = {.type = ICMP_UNREACHABLE, .code = port ? 3 : 13},
    };
    if (bpf_skb_load_bytes(skb, ETH_HLEN, error.quoted, sizeof error.quoted))
        return false;
    error.ip.check = fold(bpf_csum_diff(NULL, 0, &error.ip, IPV4_SIZE, 0));
    error.icmp.checksum = fold(bpf_csum_diff(NULL, 0, &error.icmp, sizeof error - IPV4_SIZE, 0));
    return set_content(skb, &error, sizeof error);
}

// ICMP would not do for TCP: Linux takes one that arrives during connect(2) as a mere hint.
// The segment keeps its length, and its checksum is only adjusted, since it may be an offloaded
// one that the sender left unfinished.
INLINE int send_reset(struct __sk_buff *skb, const struct sandbox *sandbox,
                      const struct packet *packet) {
    const union transport *segment = &packet->transport;
    union transport reset = *segment;
    reset.source_port = segment->destination_port;
    reset.destination_port = segment->source_port;
    reset.sequence = segment->flags & ACK ? segment->acknowledgement : 0;
    reset.acknowledgement = swap32(swap32(segment->sequence) + 1);
    reset.flags = segment->flags & ACK ? RST : RST | ACK;

    u32 change = bpf_csum_diff(segment, sizeof reset, &reset, sizeof reset, 0);
    u32 source = ETH_HLEN + address_offset(packet, SOURCE);
    u32 destination = ETH_HLEN + address_offset(packet, DESTINATION);
    if (store_address(skb, source, packet->v6, &packet->destination) ||
        store_address(skb, destination, packet->v6, &packet->source) ||
        bpf_skb_store_bytes(skb, transport_offset(packet), &reset, sizeof reset, 0) ||
        bpf_l4_csum_replace(skb, checksum_offset(packet), 0, change, 0))
        return DROP;
    return deliver(skb, sandbox, &packet->ethernet.from);
}

// Tells the sender of a well-formed unicast packet at once. Errors are never answered.
GLOBAL int reject(struct __sk_buff *skb, const struct sandbox *sandbox,
                  const struct packet *packet) {
    REQUIRE(sandbox && packet, DROP);
    if (packet->protocol == IPPROTO_TCP)
        return packet->transport.flags & RST ? DROP : send_reset(skb, sandbox, packet);
    if (is_icmp(packet) && packet->transport.type != (packet->v6 ? ICMP6_ECHO : ICMP_ECHO))
        return DROP;
    return make_unreachable(skb, packet) ? deliver(skb, sandbox, &packet->ethernet.from) : DROP;
}
