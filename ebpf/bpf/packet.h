// Reading and rewriting headers. Everything goes through helpers that copy, because a tap may
// deliver headers outside the linear area.
#pragma once

#include "maps.h"

enum { IPV4_SIZE = 20, IPV6_SIZE = 40, TCP_SIZE = 20, UDP_SIZE = 8, ICMP_SIZE = 8 };
enum { FIN = 0x01, SYN = 0x02, RST = 0x04, ACK = 0x10 };
enum { ICMP_UNREACHABLE = 3, ICMP_ECHO = 8 };
enum {
    ICMP6_UNREACHABLE = 1,
    ICMP6_TOO_BIG = 2,
    ICMP6_ECHO = 128,
    ICMP6_ROUTER_SOLICITATION = 133,
    ICMP6_SOLICITATION = 135,
    ICMP6_ADVERTISEMENT = 136,
};
enum { DONT_FRAGMENT = 0x4000, FRAGMENT_BITS = 0x3fff };
enum { DNS_PORT = 53 };

struct ethernet {
    struct mac to, from;
    u16 type;
};

// The start of a TCP, UDP or ICMP header.
union transport {
    struct {
        u16 source_port, destination_port;
        u32 sequence, acknowledgement;
        u8 offset, flags;
    };
    struct {
        u8 type, code;
    };
};

struct packet {
    struct address source, destination;
    union transport transport;
    struct ethernet ethernet;
    u8 protocol;
    u8 v6;
    // The number of the process that sent it, or 0; see `process.h`.
    u32 process;
};

INLINE u32 difference(const struct address *a, const struct address *b) {
    return (a->word[0] ^ b->word[0]) | (a->word[1] ^ b->word[1]) | (a->word[2] ^ b->word[2]) |
           (a->word[3] ^ b->word[3]);
}

INLINE bool same_address(const struct address *a, const struct address *b) {
    u32 bits = difference(a, b);
    // Keeps clang from making four branches, each of which the verifier would have to walk.
    asm volatile("" : "+r"(bits));
    return bits == 0;
}

INLINE bool is_unset(const struct address *a) {
    return same_address(a, &(struct address){});
}

INLINE bool same_mac(const struct mac *a, const struct mac *b) {
    return ((a->half[0] ^ b->half[0]) | (a->half[1] ^ b->half[1]) | (a->half[2] ^ b->half[2])) == 0;
}

INLINE struct address mapped(u32 v4) {
    return (struct address){{0, 0, swap32(0xffff), v4}};
}

INLINE bool is_mapped(const struct address *a) {
    return (a->word[0] | a->word[1] | (a->word[2] ^ swap32(0xffff))) == 0;
}

INLINE bool in_range(const struct port_range *range, u16 port) {
    return port >= range->first && port <= range->last;
}

INLINE u32 ip_size(const struct packet *packet) {
    return packet->v6 ? IPV6_SIZE : IPV4_SIZE;
}

INLINE u32 transport_offset(const struct packet *packet) {
    return ETH_HLEN + ip_size(packet);
}

INLINE bool is_icmp(const struct packet *packet) {
    return packet->protocol == (packet->v6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP);
}

INLINE bool is_icmp6(const struct packet *packet, u8 type) {
    return packet->v6 && is_icmp(packet) && packet->transport.type == type;
}

INLINE bool is_opening(const struct packet *packet) {
    return packet->protocol == IPPROTO_TCP && (packet->transport.flags & (SYN | ACK)) == SYN;
}

INLINE bool is_multicast(const struct packet *packet) {
    u32 v4 = swap32(packet->destination.word[3]);
    return packet->v6 ? (u8)packet->destination.word[0] == 0xff : v4 >> 28 == 0xe || v4 == ~0u;
}

// Reads the addresses and protocol of the IP header at `offset`; `packet->v6` says which kind.
INLINE enum refusal parse_ip(struct __sk_buff *skb, u32 offset, struct packet *packet) {
    if (packet->v6) {
        struct ipv6hdr ip;
        if (bpf_skb_load_bytes(skb, offset, &ip, sizeof ip) || ip.version != 6)
            return REFUSED_MALFORMED;
        copy(&packet->source, &ip.saddr, sizeof ip.saddr);
        copy(&packet->destination, &ip.daddr, sizeof ip.daddr);
        packet->protocol = ip.nexthdr;
        // Mapped addresses would be taken for IPv4 ones in our tables.
        if (is_mapped(&packet->source) || is_mapped(&packet->destination))
            return REFUSED_MALFORMED;
        if (ip.nexthdr == IPPROTO_FRAGMENT)
            return REFUSED_FRAGMENT;
        if (ip.nexthdr == IPPROTO_HOPOPTS || ip.nexthdr == IPPROTO_ROUTING ||
            ip.nexthdr == IPPROTO_DSTOPTS)
            return REFUSED_IP_OPTIONS;
        return NOT_REFUSED;
    }
    struct iphdr ip;
    if (bpf_skb_load_bytes(skb, offset, &ip, sizeof ip) || ip.version != 4 || ip.ihl < 5)
        return REFUSED_MALFORMED;
    packet->source = mapped(ip.saddr);
    packet->destination = mapped(ip.daddr);
    packet->protocol = ip.protocol;
    if (ip.frag_off & swap16(FRAGMENT_BITS))
        return REFUSED_FRAGMENT;
    return ip.ihl == 5 ? NOT_REFUSED : REFUSED_IP_OPTIONS;
}

// Fills a zeroed `packet` as far as it can be read. Only TCP, UDP and ICMP are not refused.
GLOBAL enum refusal parse(struct __sk_buff *skb, struct packet *packet) {
    REQUIRE(packet, REFUSED_MALFORMED);
    if (bpf_skb_load_bytes(skb, 0, &packet->ethernet, ETH_HLEN))
        return REFUSED_MALFORMED;
    u16 type = swap16(packet->ethernet.type);
    if (skb->vlan_present || type == ETH_P_8021Q || type == ETH_P_8021AD)
        return REFUSED_VLAN;
    if (type != ETH_P_IP && type != ETH_P_IPV6)
        return REFUSED_ETHER_TYPE;
    packet->v6 = type == ETH_P_IPV6;
    enum refusal refusal = parse_ip(skb, ETH_HLEN, packet);
    if (refusal)
        return refusal;

    u32 offset = transport_offset(packet);
    if (packet->protocol == IPPROTO_TCP) {
        if (skb->len < offset + TCP_SIZE ||
            bpf_skb_load_bytes(skb, offset, &packet->transport, sizeof packet->transport))
            return REFUSED_MALFORMED;
        return NOT_REFUSED;
    }
    if (packet->protocol != IPPROTO_UDP && !is_icmp(packet))
        return REFUSED_IP_PROTOCOL;
    return bpf_skb_load_bytes(skb, offset, &packet->transport, UDP_SIZE) ? REFUSED_MALFORMED
                                                                         : NOT_REFUSED;
}

// Reads the packet that an ICMP error quotes, as far as its ports.
INLINE bool parse_quoted(struct __sk_buff *skb, const struct packet *error, struct packet *quoted) {
    u32 offset = transport_offset(error) + ICMP_SIZE;
    quoted->v6 = error->v6;
    return !parse_ip(skb, offset, quoted) &&
           !bpf_skb_load_bytes(skb, offset + ip_size(error), &quoted->transport, UDP_SIZE);
}

INLINE u32 checksum_offset(const struct packet *packet) {
    u32 field = packet->protocol == IPPROTO_TCP ? 16 : packet->protocol == IPPROTO_UDP ? 6 : 2;
    return transport_offset(packet) + field;
}

// The destination follows the source in both kinds of header.
enum end { SOURCE, DESTINATION };

INLINE u32 address_offset(const struct packet *packet, enum end end) {
    return packet->v6 ? offsetof(struct ipv6hdr, saddr) + 16 * end
                      : offsetof(struct iphdr, saddr) + 4 * end;
}

INLINE long store_address(struct __sk_buff *skb, u32 offset, bool v6, const struct address *to) {
    return v6 ? bpf_skb_store_bytes(skb, offset, to, 16, 0)
              : bpf_skb_store_bytes(skb, offset, &to->word[3], 4, 0);
}

// Replaces one end's address and fixes the checksums that cover it. Returns 0 on success.
GLOBAL int rewrite(struct __sk_buff *skb, const struct packet *packet, enum end end,
                   const struct address *to) {
    REQUIRE(packet && to, -1);
    const struct address *from = end == SOURCE ? &packet->source : &packet->destination;
    u32 change = bpf_csum_diff(from, sizeof *from, to, sizeof *to, 0);
    long failed = store_address(skb, ETH_HLEN + address_offset(packet, end), packet->v6, to);
    if (!packet->v6)
        failed |= bpf_l3_csum_replace(skb, ETH_HLEN + offsetof(struct iphdr, check), 0, change, 0);
    if (packet->protocol == IPPROTO_ICMP)
        return failed;
    u64 flags = BPF_F_PSEUDO_HDR | (packet->protocol == IPPROTO_UDP ? BPF_F_MARK_MANGLED_0 : 0);
    return failed | bpf_l4_csum_replace(skb, checksum_offset(packet), 0, change, flags);
}

INLINE u16 fold(u32 sum) {
    sum = (sum & 0xffff) + (sum >> 16);
    return ~(sum + (sum >> 16));
}
