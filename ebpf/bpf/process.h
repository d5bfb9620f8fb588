// Gives the process behind a packet a number, under which the worker and the supervisor find it in
// the table `processes`. The number travels as the packet's mark, or in an event.
//
// The table keeps each sandbox's latest processes, so an entry outlives its process and its socket.
#pragma once

#include "maps.h"

INLINE bool is_same_process(const struct process *a, const struct process *b) {
    const u64 *ours = (const void *)a, *theirs = (const void *)b;
    u64 bits = 0;
#pragma unroll
    for (u32 word = 0; word < offsetof(struct process, sandbox) / sizeof bits; word++) {
        bits |= ours[word] ^ theirs[word];
        // Keeps clang from loading every word first, which would fill the stack.
        asm volatile("" : "+r"(bits));
    }
    return bits == 0;
}

// Enters a process of `process->sandbox`, unless it has an entry that will last for a while yet.
INLINE u32 enter_process(const struct process *process) {
    struct process_key key = {process->sandbox};
    struct process_numbers *numbers = bpf_map_lookup_elem(&process_numbers, &key.sandbox);
    if (!numbers) {
        bpf_map_update_elem(&process_numbers, &key.sandbox, &(struct process_numbers){},
                            BPF_NOEXIST);
        numbers = bpf_map_lookup_elem(&process_numbers, &key.sandbox);
    }
    if (!numbers)
        return 0;

    u32 *recent = &numbers->by_pid[process->pid % RECENT_PIDS], number = *recent;
    key.place = number % PROCESSES_EACH;
    struct process *entry = bpf_map_lookup_elem(&processes, &key);
    if (entry && entry->number == number && numbers->last - number < PROCESSES_EACH / 2 &&
        is_same_process(entry, process))
        return number;

    number = __sync_fetch_and_add(&numbers->last, 1) + 1;
    key.place = number % PROCESSES_EACH;
    // An entry is changed in place. If it were replaced, its memory could go to another sandbox
    // while it is being read.
    bpf_map_update_elem(&processes, &key, process, BPF_NOEXIST);
    entry = bpf_map_lookup_elem(&processes, &key);
    if (!entry)
        return 0;
    entry->number = 0;
    asm volatile("" ::: "memory");
    copy(entry, process, offsetof(struct process, sandbox));
    asm volatile("" ::: "memory");
    entry->number = *recent = number;
    return number;
}

// Returns 0 unless the packet comes from a socket of this kernel that the socket hook has seen.
GLOBAL u32 process_number(struct __sk_buff *skb, const struct sandbox *sandbox) {
    REQUIRE(sandbox, 0);
    struct bpf_sock *socket = skb->sk;
    struct socket_owner *owner = socket ? bpf_sk_storage_get(&socket_owners, socket, 0, 0) : NULL;
    if (!owner || !owner->process.pid)
        return 0;
    // A socket is the sandbox's that it first sends from. Another could pass its packets on.
    if (!owner->process.sandbox)
        owner->process.sandbox = sandbox->id;
    if (owner->process.sandbox != sandbox->id || sandbox->flags & NO_PROCESSES)
        return 0;
    if (!(sandbox->flags & HAS_STEPS))
        owner->process.step_limit = 0;
    return enter_process(&owner->process);
}
