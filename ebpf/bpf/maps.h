// What the programs share with the supervisor. `src/layout.rs` mirrors every type here.
//
// A daemon that takes over keeps these maps, so a change to a layout or a meaning needs a new
// version of the take-over protocol (`daemon/src/daemon/protocol.rs`).
#pragma once

#include "socket_owner.h"

// IPv4 addresses are held in their mapped form, `::ffff:a.b.c.d`.
struct address {
    u32 word[4];
};

struct mac {
    u16 half[3];
};

enum refusal {
    NOT_REFUSED,
    REFUSED_UDP,
    REFUSED_ICMP,
    REFUSED_IP_PROTOCOL,
    REFUSED_ETHER_TYPE,
    REFUSED_VLAN,
    REFUSED_FRAGMENT,
    REFUSED_IP_OPTIONS,
    REFUSED_MALFORMED,
    REFUSED_MULTICAST,
    REFUSED_RESERVED,
    REFUSED_NO_IPV6,
    REFUSED_INBOUND,
    REFUSED_PROXY_INBOUND,
    REFUSED_FOREIGN_SOURCE,
    REFUSED_QUARANTINE,
    REFUSED_CONNECTION_RATE,
    REFUSED_QUERY_RATE,
    REFUSED_DATAGRAM_RATE,
    REFUSED_FLOW_LIMIT,
    REFUSED_UNRECORDED,
    REFUSAL_COUNT,
};

enum { MAX_RULES = 32, MAX_UDP_RANGES = 8, MAX_ADDRESSES = 4, SOURCES_PER_FAMILY = 8 };

struct port_range {
    u16 first, last;
};

// Lets TCP bypass the proxy: into the sandbox's ports, or out to a service's.
struct rule {
    struct address network, mask;
    struct port_range ports;
    enum { FROM_IPV4 = 1, FROM_IPV6 = 2, FROM_HOST = 4, TO_SERVICE = 8 } kind;
};

enum sandbox_flag {
    // The far end is a veth in another namespace, which `bpf_redirect_peer` reaches.
    HAS_PEER = 1,
    QUARANTINED = 2,
    NO_IPV6 = 4,
    // The journal is down, so no direct flow may begin.
    UNRECORDED = 8,
    // Its sockets are its runtime's, so their owner is not the process behind a packet.
    NO_PROCESSES = 16,
    // Its init marks each command with its step.
    HAS_STEPS = 32,
};

// Written by the supervisor alone.
struct sandbox {
    u32 id, ifindex, gateway_veth, flags;
    u32 worker_uid;
    u32 connections_per_second;
    // How many of `state.flows_opened` the supervisor has swept away.
    u32 flows_retired;
    u32 rule_count;
    // The interface's own. We give it for every neighbour, and a bridge takes it for local.
    struct mac mac;
    u16 padding;
    struct port_range udp[MAX_UDP_RANGES];
    struct address addresses[MAX_ADDRESSES];
    struct rule rules[MAX_RULES];
};

struct station {
    struct address address;
    struct mac mac;
    u16 padding;
};

// Written by the programs alone. The counters come first, since the supervisor reads only them.
struct state {
    // Refusals that produced no event.
    u64 unreported[REFUSAL_COUNT];
    // Rate limiters; see `admit`.
    u64 event_due, connection_due, query_due, datagram_due, flow_due;
    u32 flows_opened;
    u32 next_source[2];
    // What each of the sandbox's aliases stands for: IPv4 first, then IPv6.
    struct station sources[2 * SOURCES_PER_FAMILY];
    // For direct flows: the first address of each family, and the first MAC, that it used.
    struct address claimed[2];
    struct mac claimed_mac;
    u16 padding;
    // The last permitted neighbour to ask for the sandbox's MAC, by family.
    struct station asker[2];
};

struct flow_key {
    u32 id;
    struct address own, peer;
    u16 own_port, peer_port;
};

enum flow_flag {
    FLOW_ANSWERED = 1,
    FLOW_FIN_IN = 2,
    FLOW_FIN_OUT = 4,
    FLOW_RESET = 8,
};

struct flow {
    u64 bytes_out, bytes_in;
    u64 opened, seen;
    u32 flags;
    // The kinds of rule that could have let it begin.
    u16 kinds;
    struct mac peer_mac;
    u32 padding;
};

// A refused packet, or with NOT_REFUSED a new direct flow.
struct event {
    // The earlier flow whose addresses and ports this one takes over, if any.
    struct flow replaced;
    struct flow_key key;
    // The number of the process that sent it, or 0.
    u32 process;
    u8 refusal;
    u8 inbound;
    // The IP protocol if `key.peer` is set, otherwise the EtherType.
    u16 protocol;
};

enum { PROCESSES_EACH = 256, RECENT_PIDS = 32 };

// A process's place is its number, modulo PROCESSES_EACH.
struct process_key {
    u32 sandbox, place;
};

struct process_numbers {
    u32 last;
    // The latest number for each remainder of a pid, so that a busy process needs only one.
    u32 by_pid[RECENT_PIDS];
};

enum listener { TCP_V4, TCP_V6, UDP_V4, UDP_V6, LISTENER_COUNT };

// The loader sets the real sizes of the first five.
MAP(sandboxes, BPF_MAP_TYPE_HASH, u32, struct sandbox, 1, BPF_F_NO_PREALLOC);
MAP(states, BPF_MAP_TYPE_HASH, u32, struct state, 1, BPF_F_NO_PREALLOC);
MAP(flows, BPF_MAP_TYPE_HASH, struct flow_key, struct flow, 1, BPF_F_NO_PREALLOC);
MAP(processes, BPF_MAP_TYPE_HASH, struct process_key, struct process, 1, BPF_F_NO_PREALLOC);
MAP(process_numbers, BPF_MAP_TYPE_HASH, u32, struct process_numbers, 1, BPF_F_NO_PREALLOC);
MAP(listeners, BPF_MAP_TYPE_SOCKMAP, u32, u32, LISTENER_COUNT, 0);
MAP(entries, BPF_MAP_TYPE_PROG_ARRAY, u32, u32, 3, 0);

struct {
    int (*type)[BPF_MAP_TYPE_RINGBUF];
    int (*max_entries)[4096];
} events SEC(".maps");

_Static_assert(sizeof(struct sandbox) == 1416, "see layout.rs");
_Static_assert(sizeof(struct state) == 696, "see layout.rs");
_Static_assert(sizeof(struct flow_key) == 40, "see layout.rs");
_Static_assert(sizeof(struct flow) == 48, "see layout.rs");
_Static_assert(sizeof(struct process_numbers) == 132, "see layout.rs");
_Static_assert(sizeof(struct event) == 96, "see layout.rs");
