//! Privilege, code, files and sockets.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use libc::*;
use rustix::io::Errno;

use super::puppet::{FILTERED, Outcome, Puppet};
use super::{EXPORTER_UID, RECORDER_UID, WORKER_UID, daemon_with_exporter};
use crate::support::*;

#[test]
fn no_child_can_gain_privilege_run_code_or_reach_the_hosts_files() -> Result<()> {
    let lab = lab()?;
    let daemon = daemon_with_exporter(&lab)?;
    let (folder, file) = (lab.path("anyones"), lab.path("anyones/file"));
    fs::create_dir(&folder)?;
    fs::write(&file, "the host's")?;
    for path in [&folder, &file] {
        fs::set_permissions(path, Permissions::from_mode(0o777))?;
    }

    for (role, uid) in
        [("__worker", WORKER_UID), ("__recorder", RECORDER_UID), ("__exporter", EXPORTER_UID)]
    {
        let child = Puppet::of(daemon.process().child(role)?);
        let (twin, root) = (Puppet::twin(&lab, uid)?, Puppet::twin(&lab, 0)?);
        let refuses = |what, twin: &Puppet, errors: &[Errno], act: &dyn Fn(&Puppet) -> Outcome| {
            let outcome = act(&child);
            assert!(errors.iter().any(|&it| outcome == Err(it)), "{role}: {what}: {outcome:?}");
            assert_eq!(act(twin).err(), None, "the twin of {role}: {what}");
        };
        let (filtered, denied) = (&[Errno::NOSYS], &[Errno::NOSYS, Errno::ACCESS]);

        for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
            assert_eq!(child.process.status(set).as_deref(), Some("0000000000000000"), "{role}");
        }
        refuses("make a namespace", &root, filtered, &|it| {
            it.call(SYS_unshare, &[CLONE_NEWUSER.into()])
        });
        refuses("become root", &Puppet::twin(&lab, 0)?, filtered, &|it| it.call(SYS_setuid, &[0]));
        let neighbour = Puppet::twin(&lab, uid)?;
        let id = i64::from(neighbour.process.0);
        refuses("signal", &twin, filtered, &|it| it.call(SYS_kill, &[id, 0]));
        refuses("signal a thread", &twin, filtered, &|it| it.call(SYS_tgkill, &[id, id, 0]));
        refuses("have the kernel signal", &twin, filtered, &|it| {
            it.call(SYS_fcntl, &[0, F_SETOWN.into(), id])
        });

        refuses("read a file", &twin, denied, &|it| it.open(&file, O_RDONLY));
        refuses("write a file", &twin, denied, &|it| it.open(&file, O_WRONLY));
        refuses("list a folder", &twin, denied, &|it| it.open(&folder, O_DIRECTORY));
        refuses("read /proc", &twin, denied, &|it| it.open("/proc/version", O_RDONLY));
        refuses("create a file", &twin, denied, &|it| {
            it.open(folder.join(role), O_WRONLY | O_CREAT | O_EXCL | O_APPEND)
        });
        refuses("delete a file", &twin, denied, &|it| it.unlink(folder.join(role)));
        refuses("open a Unix socket", &twin, filtered, &|it| it.socket(AF_UNIX, SOCK_STREAM, 0));
        refuses("open a pair of datagram sockets", &twin, filtered, &|it| {
            it.call(SYS_socketpair, &[AF_UNIX.into(), SOCK_DGRAM.into(), 0, it.put(&[])])
        });

        let (code, private) = (i64::from(PROT_READ | PROT_EXEC), MAP_PRIVATE | MAP_ANONYMOUS);
        refuses("map code", &twin, filtered, &|it| {
            it.call(SYS_mmap, &[0, 4096, code, private.into(), -1, 0])
        });
        refuses("turn data into code", &twin, filtered, &|it| {
            it.call(SYS_mprotect, &[it.put(&[]), 4096, code])
        });
        refuses("run a program", &twin, filtered, &|it| {
            let program = it.path("/bin/true");
            it.call(SYS_execve, &[program, it.put(&program.to_ne_bytes()), 0])
        });
        // The twin would have a copy that runs on from the middle of the vDSO, so it is given flags
        // that the kernel itself rejects.
        let fork = |it: &Puppet| it.call(SYS_clone, &[(CLONE_SIGHAND | SIGCHLD).into()]);
        assert_eq!([fork(&child), fork(&neighbour)], [FILTERED, Err(Errno::INVAL)], "{role}");

        assert_eq!(daemon.process().child(role)?, child.process);
    }
    allowing(&lab, &[GOOD])?.assert_reaches(&lab, GOOD)
}

/// The connect filter sees no other protocol, and no address that a routing header holds.
#[test]
fn the_worker_opens_only_plain_tcp_and_udp_sockets() -> Result<()> {
    let lab = lab()?;
    let daemon = lab.daemon(&[])?;
    let worker = Puppet::of(daemon.process().child("__worker")?);
    let recorder = Puppet::of(daemon.process().child("__recorder")?);
    lab.host().sysctl("ipv4/ping_group_range", &format!("{WORKER_UID} {WORKER_UID}"))?;
    let twin = Puppet::twin(&lab, WORKER_UID)?;

    for (family, kind, protocol) in [(AF_INET, SOCK_DGRAM, IPPROTO_ICMP), (AF_NETLINK, SOCK_RAW, 0)]
    {
        assert_eq!(worker.socket(family, kind, protocol), FILTERED);
        twin.socket(family, kind, protocol)?;
    }
    // Whether the twin could have these depends on the kernel's build.
    for protocol in [IPPROTO_MPTCP, IPPROTO_SCTP] {
        assert_eq!(worker.socket(AF_INET, SOCK_STREAM, protocol), FILTERED);
    }
    assert_eq!(worker.socket(AF_INET, SOCK_DGRAM, IPPROTO_UDPLITE), FILTERED);

    // Of bpf(2) it has the lookup alone, which here finds no map.
    let bpf = |command| worker.call(SYS_bpf, &[command, worker.put(&[0; 32]), 32]);
    assert_ne!(bpf(1), FILTERED);
    assert!((0..40).filter(|&command| command != 1).all(|command| bpf(command) == FILTERED));

    for (family, level, option) in
        [(AF_INET, IPPROTO_IP, IP_OPTIONS), (AF_INET6, IPPROTO_IPV6, IPV6_RTHDR)]
    {
        let clear = |it: &Puppet| {
            let socket = it.socket(family, SOCK_STREAM, IPPROTO_TCP).expect("TCP is allowed");
            it.call(SYS_setsockopt, &[socket, level.into(), option.into(), it.put(&[]), 0])
        };
        // Some kernels refuse the twin too, for want of a capability.
        assert_eq!(clear(&worker), FILTERED);
        assert_ne!(clear(&twin), FILTERED);
        assert_eq!(recorder.socket(family, SOCK_STREAM, 0), FILTERED);
    }
    Ok(())
}
