//! The kernel's refusal of the worker's own traffic. Only the lab's link-local canaries are aimed
//! at; every other closed address is looked up in the kernel's table, as data.

use std::fs::{self, File};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{Map, MapData};
use libc::{MSG_FASTOPEN, SOCK_DGRAM, SOCK_STREAM};
use outgate_lab::{Command, Connection, Daemon, Process};
use rustix::io::Errno;
use rustix::process::Signal;

use super::WORKER_UID;
use super::puppet::{Outcome, Puppet};
use crate::support::live::metric;
use crate::support::*;

const CANARY: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 77);
const CANARY_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0x77);
const FILTERED: Outcome = Err(Errno::PERM);
const FILTER_METRIC: &str = "outgate_worker_fenced";

#[test]
fn the_kernel_refuses_the_workers_own_traffic_to_a_link_local_canary() -> Result<()> {
    let lab = lab_with_ipv6()?;
    let (public, public_v6) = (lab.name(GOOD), "2001:db8::1".parse::<IpAddr>()?);
    for address in [CANARY.into(), public, public_v6] {
        lab.serve((address, 80), Connection::echo)?;
    }
    lab.internet().add_address(Lab::UPLINK, &format!("{CANARY_V6}/64"))?;
    lab.host().add_address(Lab::UPLINK, "fe80::2/64")?;
    let scoped = |link| SocketAddr::from(SocketAddrV6::new(CANARY_V6, 80, 0, link));
    let far_end = scoped(lab.internet().index(Lab::UPLINK)?);
    let _listener = lab.internet().enter(|| TcpListener::bind(far_end))??;
    let closed = [
        (CANARY, 80).into(),
        (CANARY.to_ipv6_mapped(), 80).into(),
        scoped(lab.host().index(Lab::UPLINK)?),
    ];
    let ways = |it: &Puppet, to| {
        [
            it.connect(SOCK_STREAM, to),
            it.send(SOCK_STREAM, MSG_FASTOPEN, to),
            it.connect(SOCK_DGRAM, to),
            it.send(SOCK_DGRAM, 0, to),
        ]
    };
    let mut internet = lab.internet().watch()?;
    let daemon = lab.daemon(&[])?;
    assert_eq!(metric(&daemon, FILTER_METRIC)?, 1);

    for _first_and_its_successor in 0..2 {
        let worker = worker_of(&daemon)?;
        for to in closed {
            assert_eq!(ways(&worker, to), [FILTERED; 4], "{to}");
        }
        for to in [public, public_v6] {
            assert_eq!(ways(&worker, (to, 80).into()), [Ok(0), Ok(1), Ok(0), Ok(1)], "{to}");
        }
        worker.process.signal(Signal::KILL)?;
        wait_until("the worker be reaped", || worker.process.status("State").is_none())?;
    }
    assert_eq!([internet.sent_to(CANARY), internet.sent_to(CANARY_V6)], [0, 0]);

    let twin = Puppet::twin(&lab, WORKER_UID)?;
    for to in closed {
        assert_eq!(ways(&twin, to), [Ok(0), Ok(1), Ok(0), Ok(1)], "{to}");
    }
    assert!(internet.sent_to(CANARY) > 0 && internet.sent_to(CANARY_V6) > 0);
    Ok(())
}

#[test]
fn the_kernels_table_closes_metadata_loopback_multicast_and_the_host() -> Result<()> {
    let lab = lab_with_ipv6()?;
    let daemon = lab.daemon(&["--upstream-proxy=http://proxy.example.test:3128"])?;
    let table = Table::of(daemon.process())?;

    let far = "169.254.169.254 169.254.170.2 168.63.129.16 100.100.100.200 192.0.0.192 \
        fd00:ec2::254 fd20:ce::254 64:ff9b::168.63.129.16 169.254.0.1 fe80::1 224.0.0.1 \
        255.255.255.255 ff02::1 2002:a00:1:: 2001::1 4000::";
    for address in far.split(' ') {
        let address = address.parse()?;
        assert!(!table.opens(address, 80) && !table.opens(address, 3128), "{address}");
    }
    // The proxy's name may stand for this host.
    let own = format!("127.0.0.1 127.9.9.9 0.0.0.0 :: ::1 {} {}", Lab::HOST, Lab::HOST_V6);
    for address in own.split(' ') {
        let address = address.parse()?;
        assert!(!table.opens(address, 80) && table.opens(address, 3128), "{address}");
    }
    for address in "11.0.0.1 10.0.0.1 168.63.129.17 2600::1 fd77::7 64:ff9b::11.0.0.1".split(' ') {
        assert!(table.opens(address.parse()?, 80), "{address}");
    }

    let later = IpAddr::from([10, 9, 9, 9]);
    lab.host().veth("later", lab.internet(), "later")?;
    lab.host().add_address("later", &format!("{later}/32"))?;
    wait_until("a new address of the host close", || !table.opens(later, 80))?;
    lab.host().delete_link("later")?;
    Ok(wait_until("it open again", || table.opens(later, 80))?)
}

#[test]
fn only_its_own_gateways_services_and_proxy_are_open_to_a_worker() -> Result<()> {
    let lab = lab()?;
    for port in [1000, 2000] {
        lab.serve((CANARY, port), Connection::echo)?;
    }
    let start = |flag| Sandbox::start(lab.run().args(["--allow", RAW]).arg(flag));
    let with_service = start(format!("--service={RAW}={CANARY}:1000"))?;
    let with_proxy = start(format!("--upstream-proxy=http://{CANARY}:2000"))?;

    for (sandbox, own, other) in [(&with_service, 1000, 2000), (&with_proxy, 2000, 1000)] {
        let worker = Puppet::of(sandbox.supervisor(&lab)?.child("__worker")?);
        assert_eq!(worker.connect(SOCK_STREAM, (CANARY, own).into()), Ok(0));
        assert_eq!(worker.connect(SOCK_STREAM, (CANARY, other).into()), FILTERED);
        assert_eq!(worker.send(SOCK_DGRAM, 0, (CANARY, own).into()), FILTERED);
    }
    assert_echoes(&with_service.connect((with_service.resolve(GOOD)?, 7000))?, "hello\n")
}

#[test]
fn the_opening_for_a_resolver_follows_resolv_conf() -> Result<()> {
    let lab = lab()?;
    lab.serve((CANARY, 53), Connection::echo)?;
    let file = lab.path("resolv.conf");
    let name = |server: Ipv4Addr| fs::write(&file, format!("nameserver {server}\n"));
    name(Lab::RESOLVER)?;
    let daemon = lab.on_small_disk(|| {
        rustix::mount::mount_bind(&file, "/etc/resolv.conf")?;
        anyhow::Ok(lab.daemon_with(|it| it.with(|it| it.env_remove("OUTGATE_RESOLVER")))?)
    })??;
    let worker = worker_of(&daemon)?;
    let ask = |port| worker.send(SOCK_DGRAM, 0, (CANARY, port).into());

    assert_eq!(ask(53), FILTERED);
    name(CANARY)?;
    wait_until("the new resolver open", || ask(53) == Ok(1))?;
    wait_until("for TCP too", || worker.connect(SOCK_STREAM, (CANARY, 53).into()) == Ok(0))?;
    assert_eq!(ask(80), FILTERED);
    name(Lab::RESOLVER)?;
    Ok(wait_until("the old one close", || ask(53) == FILTERED)?)
}

#[test]
fn the_fence_outlives_a_killed_supervisor_and_the_next_start_sweeps_it() -> Result<()> {
    let (lab, service) = (lab()?, Service::new()?);
    lab.serve((CANARY, 80), Connection::echo)?;
    let mut daemon = service.daemon(&lab)?;
    let [cgroup] = &service.children()[..] else { panic!("{:?}", service.children()) };
    // In place of a subverted worker, which would not exit with its supervisor.
    let straggler = Puppet::twin(&lab, WORKER_UID)?;
    assert_eq!(straggler.connect(SOCK_STREAM, (CANARY, 80).into()), Ok(0));
    fs::write(cgroup.join("cgroup.procs"), straggler.process.0.to_string())?;

    daemon.process().signal(Signal::KILL)?;
    daemon.wait()?;
    assert_eq!(straggler.connect(SOCK_STREAM, (CANARY, 80).into()), FILTERED);

    drop(service.daemon(&lab)?);
    let events = cgroup.join("cgroup.events");
    wait_until("it be ended", || {
        fs::read_to_string(&events).is_ok_and(|it| it.contains("populated 0"))
    })?;
    drop(service.daemon(&lab)?);
    assert_eq!(service.children(), [] as [&Path; 0]);
    Ok(())
}

/// As in a container, and on a host that mounts only version 1.
#[test]
fn the_fence_needs_no_mount_and_leaves_the_workers_accounting() -> Result<()> {
    let (lab, service) = (lab()?, Service::new()?);
    lab.echo_udp((CANARY, 80))?;
    let daemon = lab.on_small_disk(|| {
        let read_only = rustix::mount::MountFlags::RDONLY;
        rustix::mount::mount("tmpfs", "/sys/fs/cgroup", "tmpfs", read_only, None)?;
        service.daemon(&lab)
    })??;

    let worker = worker_of(&daemon)?;
    assert_eq!(worker.send(SOCK_DGRAM, 0, (CANARY, 80).into()), FILTERED);
    let [cgroup] = &service.children()[..] else { panic!("{:?}", service.children()) };
    let read = |file| fs::read_to_string(cgroup.join(file));
    assert_eq!(read("cgroup.procs")?.trim(), worker.process.0.to_string());
    assert_eq!(read("cgroup.controllers")?.trim(), "", "it is accounted with its supervisor");
    Ok(())
}

#[test]
fn a_gateway_without_a_connect_filter_says_so() -> Result<()> {
    let (lab, service) = (lab()?, Service::new()?);
    lab.site(GOOD)?;
    let status = || {
        let report = service.around(lab.outgate()).args(["doctor", "--json"]).output()?.stdout;
        let report: serde_json::Value = serde_json::from_slice(&report)?;
        let mut checks = report["checks"].as_array().into_iter().flatten();
        anyhow::Ok(checks.find(|it| it["name"] == "fence").context("no check")?["status"].clone())
    };
    assert_eq!(status()?, "ok");
    fs::write(service.folder.path().join("cgroup.max.descendants"), "0")?;
    assert_eq!(status()?, "warning");

    let daemon = service.daemon(&lab)?;
    assert_contains(&daemon.log(), "the worker has no connect filter");
    assert_contains(&daemon.log(), "cannot make a cgroup");
    assert_eq!(metric(&daemon, FILTER_METRIC)?, 0);
    allowing(&lab, &[GOOD])?.assert_reaches(&lab, GOOD)
}

/// Its worker, once that is in service.
fn worker_of(daemon: &Daemon) -> Result<Puppet> {
    let worker = daemon.process().child("__worker")?;
    wait_until("the daemon be ready", || live::is_ready(daemon))?;
    Ok(Puppet::of(worker))
}

/// The map that a supervisor's connect filter consults.
struct Table(LpmTrie<MapData, [u8; 20], u8>);

impl Table {
    fn of(supervisor: Process) -> Result<Self> {
        let files = fs::read_dir(format!("/proc/{}/fdinfo", supervisor.0))?.flatten();
        let mut texts = files.filter_map(|file| fs::read_to_string(file.path()).ok());
        let trie =
            texts.find(|it| it.contains("map_type:\t11\n") && it.contains("key_size:\t24\n"));
        let id = trie.iter().flat_map(|it| it.lines()).find_map(|it| it.strip_prefix("map_id:\t"));
        let map = MapData::from_id(id.context("it has no connect filter")?.parse()?)?;
        Ok(Self(Map::LpmTrie(map).try_into()?))
    }

    /// The two lookups of `connect_filter.h`, for TCP.
    fn opens(&self, address: IpAddr, port: u16) -> bool {
        let address = match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        };
        [(0_u16, 0), (6, port)].into_iter().any(|(protocol, port)| {
            let key =
                [&protocol.to_ne_bytes()[..], &port.to_be_bytes(), &address.octets()].concat();
            let key = Key::new(160, key.try_into().expect("20 bytes"));
            self.0.get(&key, 0).is_ok_and(|open| open == 1)
        })
    }
}

/// A cgroup for one test's gateways, as a service manager would make.
struct Service {
    folder: tempfile::TempDir,
    /// Its `cgroup.procs`.
    door: Arc<File>,
}

impl Service {
    fn new() -> Result<Self> {
        let mut roots = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new).into_iter();
        let root = roots.find(|root| root.join("cgroup.procs").exists());
        let root = root.context("this test needs a cgroup hierarchy of version 2")?;
        let folder = tempfile::TempDir::with_prefix_in("outgate-lab-", root)?;
        let door = File::options().write(true).open(folder.path().join("cgroup.procs"))?;
        Ok(Self { folder, door: door.into() })
    }

    fn daemon(&self, lab: &Lab) -> Result<Daemon> {
        Ok(lab.daemon_with(|command| self.around(command))?)
    }

    #[allow(unsafe_code)]
    fn around(&self, command: Command) -> Command {
        let door = Arc::clone(&self.door);
        // SAFETY: between fork and exec it makes one system call, and allocates nothing.
        command.with(|it| unsafe { it.pre_exec(move || (&*door).write_all(b"0")) })
    }

    fn children(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.folder.path()).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = fs::write(self.folder.path().join("cgroup.kill"), "1");
        let _ = wait_until("its processes end", || {
            self.children().iter().for_each(|child| drop(fs::remove_dir(child)));
            fs::remove_dir(self.folder.path()).is_ok()
        });
    }
}
