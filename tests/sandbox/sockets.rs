//! The host's Unix sockets and FIFOs in a mount, which would be a way round the firewall.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::Stdio;

use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::harness::{Expect, Host};

/// Defines `connect PATH`, which prints whether it got through.
const CONNECT: &str = "connect() { python3 -c 'import socket, sys
print(socket.socket(socket.AF_UNIX).connect_ex(sys.argv[1]) == 0)' $1; }";
const GVISOR: &str = "--runtime gvisor --gvisor-network host";

fn listen(host: &Host, path: &str, mode: u32) -> UnixListener {
    let listener = UnixListener::bind(host.path(path)).unwrap();
    fs::set_permissions(host.path(path), fs::Permissions::from_mode(mode)).unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}

#[track_caller]
fn assert_unvisited(listener: &UnixListener) {
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn only_a_socket_that_is_mounted_by_name_answers_and_that_is_recorded() {
    for flags in ["", "--user root", GVISOR] {
        let host = Host::new();
        host.folder("data/deep");
        let [private, open] = [("data/private", 0o600), ("data/deep/open", 0o777)]
            .map(|(path, mode)| listen(&host, path, mode));
        let named = listen(&host, "named", 0o600);
        let script = format!(
            "{CONNECT}; for it in /r[ow]/private /r[ow]/deep/open /tmp/named; do connect $it; done"
        );
        let flags =
            format!("--mount data:/ro --mount data:/rw:rw --mount named:/tmp/named {flags}");

        assert_eq!(
            host.shell(&flags, &script).prints(),
            "False\nFalse\nFalse\nFalse\nTrue\n",
            "{flags}"
        );
        [private, open].iter().for_each(assert_unvisited);
        named.accept().unwrap();
        let segments = fs::read_dir(host.path("state/audit")).unwrap().flatten();
        let journal: String =
            segments.filter_map(|it| fs::read_to_string(it.path()).ok()).collect();
        assert!(journal.contains("/named is shared as /tmp/named"), "{journal}");
    }
}

#[test]
fn a_socket_that_appears_later_in_a_read_only_mount_does_not_answer() {
    let host = Host::new();
    host.folder("data");
    let script = format!("{CONNECT}; echo ready; read _; ls /ro; connect /ro/late");
    let mut run = host.shell("--mount data:/ro --user root", &script).stdin(Stdio::piped()).start();
    let late = listen(&host, "data/late", 0o777);
    drop(run.0.stdin.take());
    assert_eq!(run.expect("late\n") + &run.expect("\n"), "late\nFalse\n");
    assert_unvisited(&late);
}

#[test]
fn a_socket_on_a_file_system_without_idmaps_does_not_answer() {
    let host = Host::new();
    host.folder("data");
    let server = "import os, socket, sys\ns = socket.socket(socket.AF_UNIX); s.bind(\"data/s\"); s.listen()
os.chmod(\"data/s\", 0o777); os.set_inheritable(s.fileno(), True); os.execvp(sys.argv[1], sys.argv[1:])";
    let setup = format!("mount -t ramfs r data && set -- python3 -c '{server}' \"$@\"");
    let script = format!("{CONNECT}; ls /ro; connect /ro/s");
    assert_eq!(host.shell_after(&setup, "--mount data:/ro", &script).prints(), "s\nFalse\n");
}

#[test]
fn a_fifo_of_the_host_takes_no_data() {
    let host = Host::new();
    let path = host.folder("data").join("fifo");
    mknodat(CWD, &path, FileType::Fifo, Mode::RWXU, 0).unwrap();
    let reader = rustix::fs::open(&path, rustix::fs::OFlags::NONBLOCK, Mode::empty()).unwrap();
    let script = "for it in /ro/fifo /rw/fifo; do echo data >$it || echo refused; done";
    assert_eq!(
        host.shell("--mount data:/ro --mount data:/rw:rw", script).prints(),
        "refused\nrefused\n"
    );
    assert_eq!(rustix::io::read(reader, &mut [0; 8]), Ok(0));
}

#[test]
fn the_sandboxs_own_sockets_work_and_a_stale_one_can_be_replaced() {
    let host = Host::new();
    host.folder("data");
    drop(listen(&host, "data/own", 0o600));
    let script = "import os, socket; os.unlink('/rw/own')
server = socket.socket(socket.AF_UNIX); server.bind('/rw/own'); server.listen()
socket.socket(socket.AF_UNIX).connect('/rw/own')";
    host.command("--mount data:/rw:rw", &["python3", "-c", script]).exits(0);
}

#[test]
fn a_socket_cannot_be_hidden_from_the_search() {
    let host = Host::new();
    host.folder("data/folder");
    let listener = listen(&host, "data/folder/s", 0o600);
    let descend = "import os, socket; os.chdir('/rw')\ndef down(n):\n for _ in range(n): os.makedirs('d' * 200, exist_ok=True); os.chdir('d' * 200)\n";
    let run = |script: &str| {
        host.command("--mount data:/rw:rw", &["python3", "-c", &format!("{descend}{script}")])
    };

    run("down(30); os.rename('/rw/folder', 'folder')").exits(0);
    run("down(30); assert os.path.exists('folder/s'); socket.socket(socket.AF_UNIX).connect('folder/s')").complains(1, "Errno");
    assert_unvisited(&listener);
    run("down(300)").exits(0);
    run("").complains(125, "nested over 256 deep");
}
