//! What the sandbox may not do.

use crate::harness::{Expect, Host};

#[test]
fn only_root_has_capabilities_and_only_over_the_sandboxs_files_and_processes() {
    let host = Host::new();
    let script =
        "id -u; grep -E '^(Cap(Eff|Bnd)|NoNewPrivs|Seccomp:|SigBlk)' /proc/self/status | cut -f2";
    let (none, few) = ("0000000000000000", "00000000000005fb");
    for (flags, [id, effective, bound, no_new_privs]) in [
        ("", ["65532", none, few, "0"]),
        ("--user root", ["0", few, few, "0"]),
        ("--read-only", ["65532", none, none, "1"]),
        ("--read-only --user root", ["0", none, none, "1"]),
    ] {
        let expected = format!("{id}\n{none}\n{effective}\n{bound}\n{no_new_privs}\n2\n");
        assert_eq!(host.shell(flags, script).prints(), expected, "{flags}");
    }
}

#[test]
fn no_id_is_the_hosts_or_a_neighbours() {
    let host = Host::new();
    let on_host = |flags| {
        let mut run =
            host.shell(flags, "echo ready; cat /proc/self/uid_map; echo end; sleep 99").start();
        let map = run.expect("end\n");
        let ids = map.lines().filter_map(|line| line.split_whitespace().nth(1)?.parse().ok());
        (ids.collect::<Vec<u32>>(), run)
    };
    let [(one, _first), (other, _second)] = ["--user 1000", "--user 2000000"].map(on_host);
    assert!(one.iter().chain(&other).all(|id| *id >= 0x7100_0000), "{one:?} {other:?}");
    assert!(one[0].abs_diff(other[0]) >= 1 << 16, "{one:?} {other:?}");
}

#[test]
fn a_sandbox_that_takes_every_inotify_instance_takes_none_of_its_neighbours() {
    let host = Host::new();
    let take = "import ctypes, time; c = ctypes.CDLL(None)\nwhile c.inotify_init() >= 0: pass\n\
                print('ready', flush=True); time.sleep(99)";
    let _greedy = host.command("", &["python3", "-c", take]).start();
    let ask = "import ctypes; print(ctypes.CDLL(None).inotify_init() >= 0)";
    assert_eq!(host.command("", &["python3", "-c", ask]).prints(), "True\n");
}

#[test]
fn only_its_own_processes_and_interfaces_show() {
    let script = "set /proc/[0-9]*; echo $#; grep -oE '(lo|eth.*):' /proc/net/dev";
    assert_eq!(Host::new().shell("", script).prints(), "2\nlo:\neth0:\n");
}

#[test]
fn the_kernels_secrets_are_masked() {
    let script =
        "cd /proc; cat kallsyms keys cmdline 2>/dev/null; grep -c ' /proc/sys proc ro' mounts";
    assert_eq!(Host::new().shell("", script).prints(), "1\n");
}

#[test]
fn the_init_cannot_be_signalled_away() {
    let script = "kill -TERM 1; kill -STOP 1; kill -KILL 1; exit 7";
    Host::new().shell("--user root", script).exits(7);
}

#[test]
fn root_cannot_reach_the_inits_memory_or_stream() {
    let script = "head -c1 /proc/1/mem; readlink -v /proc/1/fd/3; echo x >/dev/init";
    let (_, stderr) = Host::new().shell("--user root", script).exits(2);
    assert_eq!(stderr.matches("Permission denied").count(), 2, "{stderr}");
    assert!(stderr.contains("Read-only"), "{stderr}");
}

#[test]
fn seccomp_refuses_the_dangerous_calls() {
    use libc::*;

    let wide = |value: i32| i64::from(value);
    let socket = |family, kind, protocol| [SYS_socket, wide(family), wide(kind), wide(protocol)];
    let ioctl = |request| [SYS_ioctl, 0, i64::try_from(request).unwrap(), 0];
    let cases = [
        (socket(AF_INET, SOCK_STREAM, 0), 0),
        (socket(AF_UNIX, SOCK_DGRAM, 0), 0),
        (socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), 0),
        (socket(AF_NETLINK, SOCK_RAW, NETLINK_KOBJECT_UEVENT), EPERM),
        (socket(AF_NETLINK, SOCK_RAW, NETLINK_AUDIT), EPROTONOSUPPORT),
        (socket(AF_INET, SOCK_RAW, IPPROTO_TCP), EPERM),
        ([SYS_clone, wide(CLONE_NEWNET), 0, 0], EPERM),
        ([SYS_mount, 0, 0, 0], EPERM),
        (socket(AF_VSOCK, SOCK_STREAM, 0), EPERM),
        (socket(AF_PACKET, SOCK_RAW, 0), EPERM),
        (socket(AF_ALG, SOCK_SEQPACKET, 0), EPERM),
        (ioctl(TIOCGWINSZ), ENOTTY),
        (ioctl(TIOCSTI), EPERM),
        (ioctl(TIOCSTI | 1 << 32), EPERM),
        ([SYS_unshare, wide(CLONE_NEWUSER), 0, 0], EPERM),
        // Unfiltered, this pair of flags is EINVAL.
        ([SYS_clone, wide(CLONE_NEWUSER | CLONE_FS), 0, 0], EPERM),
        ([SYS_clone3, 0, 0, 0], ENOSYS),
        ([SYS_io_uring_setup, 0, 0, 0], ENOSYS),
        ([SYS_openat2, 0, 0, 0], ENOSYS),
        ([SYS_bpf, -1, 0, 0], EPERM),
        ([SYS_keyctl, -1, 0, 0], EPERM),
    ];
    let script = format!(
        "import ctypes\nlibc = ctypes.CDLL(None, use_errno=True)\nfor call in {:?}:\n \
         print(ctypes.get_errno() if libc.syscall(*map(ctypes.c_long, call)) < 0 else 0)",
        cases.map(|(call, _)| call)
    );
    let printed = Host::new().command("--user root", &["python3", "-c", &script]).prints();
    let answers: Vec<i32> = printed.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(answers, cases.map(|(_, errno)| errno));
}
