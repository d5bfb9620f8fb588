// The connect filter: programs on the worker's cgroup that refuse the destinations which no policy
// opens. They see each `connect`, TCP Fast Open's too, and each datagram that names its
// destination.
#pragma once

#include "kernel.h"

// A range of addresses, IPv4 ones mapped. With a protocol and a port, it is an opening for those.
struct place {
    u32 prefix_bits;
    u16 protocol;
    u16 port;
    u32 address[4];
};

// 1 where it is open. The longest prefix decides, and what none covers is closed.
MAP(connect_filter, BPF_MAP_TYPE_LPM_TRIE, struct place, u8, 1 << 20, BPF_F_NO_PREALLOC);

INLINE bool is_place_open(const struct place *place) {
    const u8 *open = bpf_map_lookup_elem(&connect_filter, place);
    return open && *open;
}

// A result of 0 makes the system call fail with EPERM.
INLINE int check_destination(const volatile struct bpf_sock_addr *call, bool v6) {
    struct place place = {
        .prefix_bits = 8 * (sizeof place - sizeof place.prefix_bits),
        .address[0] = v6 ? call->user_ip6[0] : 0,
        .address[1] = v6 ? call->user_ip6[1] : 0,
        .address[2] = v6 ? call->user_ip6[2] : swap32(0xffff),
        .address[3] = v6 ? call->user_ip6[3] : call->user_ip4,
    };
    if (is_place_open(&place))
        return 1;
    place.protocol = call->protocol;
    place.port = call->user_port;
    return is_place_open(&place);
}

SEC("cgroup/connect4")
int filter_connect4(struct bpf_sock_addr *call) {
    return check_destination(call, false);
}

SEC("cgroup/connect6")
int filter_connect6(struct bpf_sock_addr *call) {
    return check_destination(call, true);
}

SEC("cgroup/sendmsg4")
int filter_sendmsg4(struct bpf_sock_addr *call) {
    return check_destination(call, false);
}

SEC("cgroup/sendmsg6")
int filter_sendmsg6(struct bpf_sock_addr *call) {
    return check_destination(call, true);
}
