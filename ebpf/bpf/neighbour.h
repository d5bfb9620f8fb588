// ARP and neighbour discovery.
//
// We answer the sandbox's questions ourselves, so that nobody on a bridge hears it. Questions about
// the sandbox reach it only from those who may open direct flows, and only they get its answer. We
// also ask it ourselves, when the proxy dials a sandbox that has never sent a packet.
#pragma once

#include "alias.h"
#include "direct.h"
#include "reply.h"

enum { ARP_REQUEST = 1, ARP_REPLY = 2 };

struct __attribute__((packed, aligned(2))) arp {
    u16 hardware, protocol;
    u8 hardware_size, protocol_size;
    u16 operation;
    struct mac sender_mac;
    u32 sender;
    struct mac target_mac;
    u32 target;
};

// A solicitation or an advertisement, with its one usual option.
struct discovery {
    struct icmp icmp;
    struct address target;
    u8 option, option_size;
    struct mac mac;
};

INLINE bool is_arp(const struct packet *packet, enum refusal refusal) {
    return refusal == REFUSED_ETHER_TYPE && packet->ethernet.type == swap16(ETH_P_ARP);
}

INLINE bool load_arp(struct __sk_buff *skb, struct arp *arp) {
    return !bpf_skb_load_bytes(skb, ETH_HLEN, arp, sizeof *arp) && arp->hardware == swap16(1) &&
           arp->protocol == swap16(ETH_P_IP) && arp->hardware_size == ETH_ALEN &&
           arp->protocol_size == 4;
}

INLINE bool load_target(struct __sk_buff *skb, struct address *target) {
    u32 offset = ETH_HLEN + IPV6_SIZE + offsetof(struct discovery, target);
    return !bpf_skb_load_bytes(skb, offset, target, sizeof *target);
}

// What every stack sends unasked when a link comes up: multicast reports and router solicitations.
INLINE bool is_housekeeping(const struct packet *packet) {
    u8 reports = packet->v6 ? IPPROTO_HOPOPTS : IPPROTO_IGMP;
    return is_multicast(packet) &&
           (packet->protocol == reports || is_icmp6(packet, ICMP6_ROUTER_SOLICITATION));
}

// Passes on the sandbox's answer, whose addresses are in `packet`, to the one who asked.
GLOBAL int release_answer(struct __sk_buff *skb, const struct sandbox *sandbox, struct state *state,
                          const struct packet *packet) {
    REQUIRE(sandbox && state && packet, DROP);
    const struct station *asker = packet->v6 ? &state->asker[1] : &state->asker[0];
    if (!sandbox->rule_count || sandbox->flags & QUARANTINED || is_unset(&asker->address) ||
        !same_address(&asker->address, &packet->destination))
        return DROP;
    return release(skb, sandbox, state, packet, &asker->mac) ? CONTINUE : DROP;
}

// The first IPv4 address that the sandbox is known to have, or 0.
INLINE u32 given_address(const struct sandbox *sandbox) {
    for (int index = 0; index < MAX_ADDRESSES; index++)
        if (is_mapped(&sandbox->addresses[index]))
            return sandbox->addresses[index].word[3];
    return 0;
}

// Turns a SYN of the proxy into a question for the sandbox's MAC. The answer gives the sandbox's
// first alias its meaning, so the proxy's next SYN is delivered.
GLOBAL int ask_for_mac(struct __sk_buff *skb, const struct sandbox *sandbox,
                       const struct packet *packet) {
    REQUIRE(sandbox && packet, DROP);
    // The padding keeps the place of the SYN's checksum, which may yet be filled in.
    struct {
        struct ethernet ethernet;
        struct arp arp;
        u8 padding[ETH_ZLEN - ETH_HLEN - sizeof(struct arp)];
    } __attribute__((aligned(4))) frame = {
        .ethernet = {.to = {{0xffff, 0xffff, 0xffff}},
                     .from = sandbox->mac,
                     .type = swap16(ETH_P_ARP)},
        .arp = {.hardware = swap16(1),
                .protocol = swap16(ETH_P_IP),
                .hardware_size = ETH_ALEN,
                .protocol_size = 4,
                .operation = swap16(ARP_REQUEST),
                .sender_mac = sandbox->mac,
                .sender = packet->source.word[3],
                .target = given_address(sandbox)},
    };
    if (!frame.arp.target || bpf_skb_change_tail(skb, ETH_ZLEN, 0) ||
        bpf_skb_store_bytes(skb, 0, &frame, ETH_ZLEN, 0))
        return DROP;
    // After `bpf_redirect_peer`, the sandbox's stack would still take the frame for IP.
    return bpf_redirect(sandbox->ifindex, 0);
}

INLINE int arp_from_sandbox(struct __sk_buff *skb, const struct sandbox *sandbox,
                            struct state *state, struct packet *packet) {
    struct arp arp;
    if (!load_arp(skb, &arp))
        return DROP;
    if (arp.operation == swap16(ARP_REPLY)) {
        packet->source = mapped(arp.sender);
        packet->destination = mapped(arp.target);
        // Nothing may ride behind it but the padding of the shortest frame.
        if (!same_mac(&arp.sender_mac, &packet->ethernet.from) || skb->len > ETH_ZLEN)
            return DROP;
        if (arp.sender && arp.sender == given_address(sandbox))
            source_slot(state, packet);
        return release_answer(skb, sandbox, state, packet);
    }
    // An answer to a probe or an announcement would look like an address conflict.
    if (arp.operation != swap16(ARP_REQUEST) || arp.sender == 0 || arp.sender == arp.target)
        return DROP;
    u32 wanted = arp.target;
    arp.operation = swap16(ARP_REPLY);
    arp.target_mac = arp.sender_mac;
    arp.target = arp.sender;
    arp.sender_mac = sandbox->mac;
    arp.sender = wanted;
    return send_back(skb, sandbox, packet, &arp, sizeof arp);
}

INLINE int advertisement_from_sandbox(struct __sk_buff *skb, const struct sandbox *sandbox,
                                      struct state *state, const struct packet *packet) {
    enum { START = ETH_HLEN + IPV6_SIZE, BARE_SIZE = offsetof(struct discovery, option) };
    // The answer to a unicast question may leave the MAC out. One that is given must be its own.
    struct discovery message = {.mac = packet->ethernet.from};
    long failed = skb->len == START + BARE_SIZE
                      ? bpf_skb_load_bytes(skb, START, &message, BARE_SIZE)
                      : bpf_skb_load_bytes(skb, START, &message, sizeof message);
    if (failed || skb->len > START + sizeof message ||
        !same_address(&message.target, &packet->source) ||
        !same_mac(&message.mac, &packet->ethernet.from))
        return DROP;
    return release_answer(skb, sandbox, state, packet);
}

INLINE int solicitation_from_sandbox(struct __sk_buff *skb, const struct sandbox *sandbox,
                                     const struct packet *packet) {
    enum { ROUTER_SOLICITED_OVERRIDE = 0xe0, TARGET_MAC_OPTION = 2 };
    struct {
        struct ipv6hdr ip;
        struct discovery message;
    } answer = {.message = {
                    .icmp = {.type = ICMP6_ADVERTISEMENT, .rest = ROUTER_SOLICITED_OVERRIDE},
                    .option = TARGET_MAC_OPTION,
                    .option_size = 1,
                    .mac = sandbox->mac,
                }};
    // Without a source it is duplicate address detection, which wants silence.
    if (is_unset(&packet->source) || !load_target(skb, &answer.message.target))
        return DROP;
    seal_icmp6(&answer.ip, &answer.message.icmp, &answer.message.target, &packet->source,
               sizeof answer.message);
    return send_back(skb, sandbox, packet, &answer, sizeof answer);
}

// An ARP packet or a solicitation towards the sandbox.
GLOBAL int question_to_sandbox(struct __sk_buff *skb, const struct sandbox *sandbox,
                               struct state *state, const struct packet *packet) {
    REQUIRE(sandbox && state && packet, DROP);
    struct address asker = packet->source, target;
    if (!packet->v6) {
        struct arp arp;
        if (!load_arp(skb, &arp) || arp.operation != swap16(ARP_REQUEST))
            return DROP;
        asker = mapped(arp.sender);
        target = mapped(arp.target);
    } else if (!load_target(skb, &target)) {
        return DROP;
    }
    // The host also asks on behalf of those whose packets it routes.
    if (!is_from_host(skb) && !has_rule(sandbox, from_network(packet), &asker, ANY_PORT))
        return DROP;
    if (!sandbox->rule_count || !owns(sandbox, state, &target, false))
        return DROP;
    *(packet->v6 ? &state->asker[1] : &state->asker[0]) =
        (struct station){asker, packet->ethernet.from};
    return CONTINUE;
}
