// The socket hook: notes on each new IP socket which process opened it. It refuses nothing.
//
// It reads the kernel's own structures, so it is an object of its own, which may fail to load
// without harm to the datapath.

#include "socket_owner.h"

// The loader sets these: the cookie of the supervisor's network namespace, and the offset of each
// STRUCTURE__FIELD in this kernel.
const volatile u64 own_namespace;
const volatile u32 task_struct__mm, task_struct__fs, task_struct__group_leader,
    task_struct__thread_pid, task_struct__signal, mm_struct__exe_file, file__f_path,
    fs_struct__root, path__mnt, path__dentry, vfsmount__mnt_root, mount__mnt, mount__mnt_parent,
    mount__mnt_mountpoint, dentry__d_parent, dentry__d_name, qstr__len, qstr__name, pid__level,
    pid__numbers, signal_struct__rlim;

HELPER(void *, get_current_task, void);
HELPER(u64, get_netns_cookie, void *context);
HELPER(long, probe_read_kernel, void *to, u32 size, const void *from);
HELPER(long, probe_read_kernel_str, void *to, u32 size, const void *from);

// Of names and of mounts together.
enum { MAX_DEPTH = 32 };
// The sizes of two structures that have never changed, and the place of a limit among the others.
enum { UPID_SIZE = 16, RLIMIT_SIZE = 16, RLIMIT_LOCKS = 10 };

// These give zero for what cannot be read.
INLINE void *pointer_at(const void *place) {
    void *value;
    bpf_probe_read_kernel(&value, sizeof value, place);
    return value;
}

INLINE u32 number_at(const void *place) {
    u32 value;
    bpf_probe_read_kernel(&value, sizeof value, place);
    return value;
}

INLINE u32 own_pid(void *task) {
    void *pid = pointer_at(pointer_at(task + task_struct__group_leader) + task_struct__thread_pid);
    return number_at(pid + pid__numbers + number_at(pid + pid__level) * UPID_SIZE);
}

INLINE u64 step_limit(void *task) {
    void *limits = pointer_at(task + task_struct__signal) + signal_struct__rlim;
    // The hard limit follows the soft one.
    return (u64)pointer_at(limits + RLIMIT_LOCKS * RLIMIT_SIZE + sizeof(u64));
}

// A `struct path`: the addresses of a `vfsmount` and a `dentry`.
struct location {
    u64 mount, dentry;
};

INLINE struct location location_at(void *path) {
    return (struct location){(u64)pointer_at(path + path__mnt),
                             (u64)pointer_at(path + path__dentry)};
}

// A walk from a file up to a process's root.
struct walk {
    struct location here, root;
    u32 used;
};

// Goes up by one name or one mount. Returns whether to go on.
GLOBAL int ascend(struct walk *walk, struct socket_owner *owner) {
    REQUIRE(walk && owner, false);
    void *dentry = (void *)walk->here.dentry, *vfsmount = (void *)walk->here.mount;
    if (walk->here.dentry == walk->root.dentry && walk->here.mount == walk->root.mount) {
        owner->process.is_whole = true;
        return false;
    }
    if (dentry == pointer_at(vfsmount + vfsmount__mnt_root)) {
        void *mount = vfsmount - mount__mnt, *parent = pointer_at(mount + mount__mnt_parent);
        walk->here.dentry = (u64)pointer_at(mount + mount__mnt_mountpoint);
        walk->here.mount = (u64)parent + mount__mnt;
        owner->process.is_whole = parent == mount;
        return parent != mount;
    }
    void *name = dentry + dentry__d_name, *parent = pointer_at(dentry + dentry__d_parent);
    u32 used = walk->used % PATH_BYTES, size = number_at(name + qstr__len) + 1;
    char *to = owner->process.path + used;
    if (size > NAME_BYTES || used + size >= PATH_BYTES ||
        bpf_probe_read_kernel_str(to, size, pointer_at(name + qstr__name)) < 0)
        return false;
    walk->used = used + size;
    walk->here.dentry = (u64)parent;
    // A file in no folder, such as a memfd, is its own parent.
    owner->process.is_whole = parent == dentry;
    return parent != dentry;
}

SEC("cgroup/sock_create")
int note_socket_owner(struct bpf_sock *socket) {
    enum { ALLOW = 1 };
    // The host's own sockets, and the worker's, pay for no more than this.
    u64 namespace = bpf_get_netns_cookie(socket);
    if (namespace == own_namespace || namespace == bpf_get_netns_cookie(NULL))
        return ALLOW;
    struct socket_owner *owner =
        bpf_sk_storage_get(&socket_owners, socket, NULL, BPF_SK_STORAGE_GET_F_CREATE);
    if (!owner)
        return ALLOW;

    void *task = bpf_get_current_task();
    void *executable = pointer_at(pointer_at(task + task_struct__mm) + mm_struct__exe_file);
    if (!executable)
        return ALLOW;
    struct walk walk = {location_at(executable + file__f_path),
                        location_at(pointer_at(task + task_struct__fs) + fs_struct__root)};
    for (int depth = 0; depth < MAX_DEPTH && ascend(&walk, owner); depth++)
        ;
    owner->process.step_limit = step_limit(task);
    owner->process.pid = own_pid(task);
    return ALLOW;
}

// The kernel lets a program read its structures only under a licence that is compatible with the
// GPL. MIT is, and this is the kernel's name for it.
char LICENSE[] SEC("license") = "Dual MIT/GPL";
