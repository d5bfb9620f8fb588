//! What the sandbox may not do.

use crate::harness::{Expect, Host};

#[test]
fn the_command_has_no_privilege() {
    let script = "id; grep -E '^(Cap|NoNewPrivs|Seccomp:|SigBlk)' /proc/self/status | cut -f2";
    let none = "0000000000000000\n".repeat(6);
    assert_eq!(
        Host::new().shell("", script).prints(),
        format!("uid=65532(sandbox) gid=65532(sandbox) groups=65532(sandbox)\n{none}1\n2\n")
    );
}

#[test]
fn root_is_refused() {
    Host::new().shell("--user 0", "true").complains(125, "cannot run as user or group 0");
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
    Host::new().shell("", script).exits(7);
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
    let printed = Host::new().command("", &["python3", "-c", &script]).prints();
    let answers: Vec<i32> = printed.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(answers, cases.map(|(_, errno)| errno));
}
