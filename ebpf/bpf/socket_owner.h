// What `socket_hook.c` notes on each new socket, for `process.h` to read.
//
// `src/layout.rs` mirrors `struct process`. A daemon that takes over keeps the map.
#pragma once

#include "kernel.h"

enum { PATH_BYTES = 256, NAME_BYTES = 128 };

struct process {
    // As the process itself knows it, in its own pid namespace.
    u32 pid;
    // `path` reaches the root.
    u32 is_whole;
    // Its hard RLIMIT_LOCKS, in which a sandbox's init puts the step.
    u64 step_limit;
    // The names on the way from its executable up to the root, each ended by a zero.
    char path[PATH_BYTES];
    // The datapath sets these. They come last, so that a reader who finds them right has not read
    // the rest while it was being replaced.
    u32 sandbox, number;
};

struct socket_owner {
    struct process process;
    // Never written. The verifier adds the longest name to the furthest place in `path`.
    char slack[NAME_BYTES];
};

MAP(socket_owners, BPF_MAP_TYPE_SK_STORAGE, int, struct socket_owner, 0, BPF_F_NO_PREALLOC);

_Static_assert(sizeof(struct process) == 280, "see layout.rs");
