//! What the sandbox sees.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::process::Command;

use crate::harness::{Expect, Host, names_in};

#[test]
fn nothing_of_the_host_shows_but_its_programs() {
    let host = Host::new();
    let top = host.shell("", "ls -A /").prints();
    let expected =
        "bin dev etc home lib lib32 lib64 libx32 opt proc root run sbin srv sys tmp usr var";
    assert!(top.lines().all(|name| expected.split(' ').any(|it| it == name)), "{top}");

    let script = "find /home /tmp /dev/shm; ls /sys /sys/devices; \
                  awk -F: '$3 >= 1000 && $3 != 65534 { print $1 }' /etc/passwd; \
                  sudo find /opt /root /run /srv /var -path /var/lib/dpkg -prune -o -type f -print";
    assert_eq!(
        host.shell("", script).prints(),
        "/home\n/home/sandbox\n/tmp\n/dev/shm\n/sys:\ndevices\nfs\n\n/sys/devices:\nsystem\n\
         sandbox\n"
    );
    let script = "cd /etc; ls -d shadow machine-id ssh ssl/private pki/tls/private pip.conf; \
                  grep -rl 'PRIVATE KEY-' .; find /dev -type b";
    assert_eq!(host.shell("", script).prints(), "");
}

#[test]
fn no_variable_or_descriptor_of_ours_gets_in() {
    let host = Host::new();
    assert_eq!(
        host.shell("--env A=1 --env LANG=C", "env | grep -vE '/etc/ssl/|^PWD=' | sort")
            .env("SECRET", "s")
            .prints(),
        "A=1\nHOME=/home/sandbox\nLANG=C\n\
         PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\nUSER=sandbox\n"
    );
    let mut leaky = host.shell_after("exec 3</ 7</ 9</", "", "ls /proc/$$/fd; ls /proc/1/fd; true");
    assert_eq!(leaky.prints(), "0\n1\n2\n");
}

#[test]
fn under_read_only_just_tmp_home_and_shm_are_writable() {
    let script = "for d in / /etc /usr /home /dev /sys /sys/fs/cgroup /tmp ~ /dev/shm; do \
                  touch $d/new 2>/dev/null && echo $d; done; \
                  awk '$4 ~ /^rw/ && $2 !~ /^.(dev|proc|sys.fs.cgroup$)/ { print $2 }' /proc/mounts";
    assert_eq!(
        Host::new().shell("--read-only", script).prints(),
        "/tmp\n/home/sandbox\n/dev/shm\n/tmp\n/home/sandbox\n"
    );
}

#[test]
fn the_generated_etc_names_the_user_the_host_and_the_resolver() {
    let script = "id -un; id -gn; pwd; uname -n; getent hosts sandbox; head -1 /etc/resolv.conf";
    let printed = Host::new().shell("--user 4321 --name sandbox", script).prints();
    assert_eq!(
        printed.split_whitespace().collect::<Vec<_>>().join(" "),
        "sandbox sandbox /home/sandbox sandbox 127.0.1.1 sandbox nameserver 192.0.0.1"
    );
}

#[test]
fn the_hosts_tools_work() {
    let script = r#"set -e
        git init -q repo && git -C repo -c user.name=n -c user.email=n@example.com commit -qm m --allow-empty
        echo awk | awk '{ print }'
        curl --version >/dev/null
        python3 -c '
import multiprocessing, os, ssl
roots = ssl.get_default_verify_paths()
print(b"BEGIN CERTIFICATE" in open(roots.cafile, "rb").read())
print(multiprocessing.Pool(2).map(abs, [-1, -2]), os.ttyname(os.openpty()[1]))'
        echo 'int main(void) { return 0; }' | cc -x c - && ./a.out"#;
    assert_eq!(Host::new().shell("", script).prints(), "awk\nTrue\n[1, 2] /dev/pts/0\n");
}

#[test]
fn root_owns_the_hosts_programs_but_cannot_read_their_private_files() {
    let host = Host::new();
    let setup = "mount -t tmpfs t /mnt && cp -a /usr/bin/busybox /mnt && mkdir /mnt/usr /mnt/etc && \
                 echo public >/mnt/open && (umask 77; echo secret >/mnt/key) && export OUTGATE_STATE_DIR=/mnt/state && \
                 mkdir /mnt/bin /mnt/state && ln -s /busybox /mnt/bin/sh";
    let script = "echo more >>/open; /busybox cat /open /key";
    let (stdout, stderr) = host.shell_after(setup, "--rootfs /mnt --user root", script).exits(1);
    assert_eq!(
        (&*stdout, stderr.contains("Permission denied")),
        ("public\nmore\n", true),
        "{stderr}"
    );

    // The default root is made in the same way.
    assert_eq!(
        host.shell("", "grep -c ' /usr .*lowerdir=usr.public' /proc/mounts").prints(),
        "1\n"
    );
}

#[test]
fn mounts_below_usr_do_not_show() {
    let host = Host::new();
    fs::write(host.folder("below").join("marker"), "").unwrap();
    let setup = "mount --bind below /usr/share && test -e /usr/share/marker";
    let script = "test -d /usr/share && ! test -e /usr/share/marker";
    host.shell_after(setup, "", script).exits(0);
}

#[test]
fn a_socket_in_the_root_leads_nowhere() {
    let host = Host::new();
    let root = host.folder("rootfs");
    for name in ["bin", "lib", "lib64"] {
        symlink(format!("usr/{name}"), root.join(name)).unwrap();
    }
    let listener = UnixListener::bind(root.join("socket")).unwrap();
    listener.set_nonblocking(true).unwrap();
    fs::set_permissions(root.join("socket"), fs::Permissions::from_mode(0o777)).unwrap();
    let connect = |path: &str| {
        let script = format!("import socket; socket.socket(socket.AF_UNIX).connect('{path}')");
        host.command(
            "--rootfs rootfs --mount /usr:/usr --mount rootfs/socket:/named",
            &["/usr/bin/python3", "-c", &script],
        )
    };

    connect("/socket").complains(1, "Connection refused");
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    connect("/named").exits(0);
    listener.accept().unwrap();
}

#[test]
fn a_rootfs_is_used_and_never_changed() {
    let host = Host::new();
    let root = host.busybox_root();
    host.folder("data");
    let listing =
        || Command::new("find").arg(&root).args(["-printf", "%p %s %m %U %T@\n"]).prints();
    let before = listing();

    let script = "busybox ls /; busybox head -1 /etc/resolv.conf; busybox id -un; echo >/tmp/x";
    assert_eq!(
        host.shell("--rootfs rootfs --mount data:/srv/data:rw", script).prints(),
        "bin\ndev\netc\nhome\nproc\nsrv\nsys\ntmp\nnameserver 192.0.0.1\nsandbox\n"
    );
    host.shell("--rootfs rootfs --user 0 --read-only", "echo >/bin/x").complains(1, "Read-only");
    host.shell("--rootfs rootfs --user 0", "echo >/bin/x && busybox rm /bin/sh").exits(0);
    assert_eq!(listing(), before);
}

#[test]
fn a_rootfs_on_a_file_system_without_idmaps_still_has_a_home_and_a_tmp() {
    let host = Host::new();
    host.busybox_root();
    host.folder("plain");
    let setup = "mount -t ramfs r plain && cp -a rootfs/. plain && mkdir plain/etc plain/home \
        && mkdir -m 1777 plain/tmp && chown 4100:4100 plain/etc";
    let script = "echo a >/tmp/a; echo b >b; busybox cat /tmp/a b; busybox id -un";
    let (stdout, stderr) = host.shell_after(setup, "--rootfs plain", script).exits(0);
    assert_eq!(stdout, "a\nb\nsandbox\n");
    assert!(stderr.contains("cannot map ids"), "{stderr}");
}

#[test]
fn links_in_a_rootfs_cannot_steer_our_writes() {
    let host = Host::new();
    let (root, outside) = (host.busybox_root(), host.folder("outside"));
    fs::write(outside.join("file"), "untouched").unwrap();
    host.folder("rootfs/etc");
    for name in ["etc/resolv.conf", "etc/hosts", "etc/passwd"] {
        symlink(outside.join("file"), root.join(name)).unwrap();
    }
    for name in ["proc", "dev", "tmp", "home"] {
        symlink(&outside, root.join(name)).unwrap();
    }
    symlink(format!("../../../../../..{}", outside.display()), root.join("srv")).unwrap();
    symlink("/", root.join("top")).unwrap();
    symlink("/sys", root.join("kernel")).unwrap();
    host.folder("data");

    let script = "busybox head -1 /etc/resolv.conf; busybox grep -c untouched /etc/passwd; ls /srv";
    let printed = host.shell("--rootfs rootfs --mount data:/srv/data", script).prints();
    assert_eq!(printed, "nameserver 192.0.0.1\n0\ndata\n");
    host.shell("--rootfs rootfs --mount data:/top:rw", "true").complains(125, "link to the root");
    host.shell("--rootfs rootfs --mount data:/kernel:rw", "true").exits(0);

    assert_eq!(names_in(&outside), ["file"]);
    assert_eq!(fs::read_to_string(outside.join("file")).unwrap(), "untouched");
    assert!(names_in(&host.path("data")).is_empty());
}
