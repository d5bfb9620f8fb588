//! The three processes: what they may do, and what their death leaves.

use std::collections::BTreeSet;
use std::fs;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use outgate_lab::{Connection, Process};
use rustix::net::{AddressFamily, Protocol, SocketType, netlink};
use rustix::process::Signal;

use crate::support::*;

#[test]
fn the_worker_and_the_recorder_are_confined_under_uids_of_their_own() -> Result<()> {
    let lab = lab()?;
    lab.site(GOOD)?;
    let sandbox = allowing(&lab, &[GOOD])?;
    sandbox.assert_reaches(&lab, GOOD)?;

    let mut uids = vec![sandbox.supervisor(&lab)?.status("Uid"), sandbox.workload().status("Uid")];
    for role in ["__worker", "__recorder"] {
        let process = sandbox.supervisor(&lab)?.child(role)?;
        assert!(!uids.contains(&process.status("Uid")), "{role} shares a uid");
        uids.push(process.status("Uid"));

        // Credentials and filters belong to threads, not to the process.
        for task in fs::read_dir(format!("/proc/{}/task", process.0))? {
            let thread = Process(task?.file_name().to_string_lossy().parse()?);
            let field = |name| thread.status(name).with_context(|| format!("{role} has no {name}"));
            for ids in ["Uid", "Gid", "Groups"] {
                assert!(field(ids)?.split_whitespace().all(|id| id != "0"), "{role}: {ids}");
            }
            for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
                assert_eq!(u64::from_str_radix(&field(set)?, 16)?, 0, "{role}: {set}");
            }
            assert_eq!([field("NoNewPrivs")?, field("Seccomp")?], ["1", "2"], "{role}");
        }
    }
    Ok(())
}

#[test]
fn killing_outgate_run_kills_the_sandbox_and_the_next_run_sweeps_up() -> Result<()> {
    let lab = lab()?;
    let site = lab.site(GOOD)?;
    script(&lab, "true").read()?;
    let after_a_clean_run = tree(&lab.path("run"));
    let sandbox = allowing(&lab, &[GOOD])?;
    sandbox.assert_reaches(&lab, GOOD)?;
    let mut family = sandbox.supervisor(&lab)?.children();
    family.extend([sandbox.supervisor(&lab)?, sandbox.shim()?, sandbox.workload()]);
    let cgroups = own_cgroups(sandbox.workload())?;
    assert!(!cgroups.is_empty());

    sandbox.client().signal(Signal::KILL)?;
    wait_until("every process die", || !family.iter().any(|process| process.is_alive()))?;

    // This test keeps the sandbox's network alive, and it must lead nowhere.
    let target = (site.address(), 443).into();
    let connect = || std::net::TcpStream::connect_timeout(&target, Duration::from_millis(500));
    if let Ok(mut stream) = sandbox.network().enter(connect)? {
        assert_eq!(read_rest(&mut stream)?, b"");
    }
    assert_eq!(script(&lab, &format!("curl -fsS https://{GOOD}/")).read()?, greeting(GOOD));
    assert_eq!(site.visits().len(), 2);

    assert_eq!(tree(&lab.path("run")), after_a_clean_run);
    assert!(!cgroups.iter().any(|cgroup| cgroup.exists()), "{cgroups:?}");
    assert!(
        !fs::read_to_string("/proc/self/mountinfo")?.contains(&*lab.path("").to_string_lossy())
    );
    Ok(())
}

#[test]
fn a_dying_worker_resets_its_streams() -> Result<()> {
    let lab = lab()?;
    lab.serve((lab.name(GOOD), 7000), Connection::echo)?;
    let sandbox = allowing(&lab, &[RAW])?;
    let mut stream = sandbox.connect((sandbox.resolve(GOOD)?, 7000))?;
    assert_echoes(&stream, "half of a reply")?;

    sandbox.supervisor(&lab)?.child("__worker")?.signal(Signal::KILL)?;
    assert_eq!(stream.read(&mut [0]).map_err(|e| e.kind()), Err(ErrorKind::ConnectionReset));
    Ok(())
}

#[test]
fn several_runs_at_once_keep_their_own_policies() -> Result<()> {
    let lab = lab()?;
    let names = ["a.test", "b.test", "c.test", "d.test"];
    let sites = names.map(|name| lab.site(name)).into_iter().collect::<Result<Vec<_>, _>>()?;
    let mut sandboxes = std::thread::scope(|scope| {
        let lab = &lab;
        let starting = names.map(|name| scope.spawn(move || allowing(lab, &[name])));
        starting.into_iter().map(|start| start.join().unwrap()).collect::<Result<Vec<_>>>()
    })?;

    // Each leaves after its turn, which must not disturb those that remain.
    for (sandbox, own) in sandboxes.iter_mut().zip(names) {
        for (name, site) in names.into_iter().zip(&sites) {
            let page = sandbox.https(&lab, name, site.address()).ok();
            assert_eq!(page, (name == own).then(|| greeting(name)));
        }
        assert!(sandbox.finish()?.success());
    }

    assert!(sites.iter().all(|site| site.visits().len() == 1));
    let allowed = lab.journal().find(&json!({"event": "connect", "verdict": "allow"}));
    let ids: BTreeSet<_> = allowed.iter().map(|record| record["sandbox_id"].to_string()).collect();
    assert_eq!(ids.len(), names.len());
    Ok(())
}

#[test]
fn the_hosts_links_routes_and_sysctls_stay_as_found() -> Result<()> {
    let lab = lab_with_ipv6()?;
    let site = lab.site_at(GOOD, "2001:db8::1".parse::<std::net::IpAddr>()?)?;
    // The kernel finishes setting up IPv6 on a link in the background; a fetch outwaits that.
    assert_eq!(lab.host().http(GOOD, site.address())?.status(), 200);
    let before = host_state(&lab)?;

    let mut sandbox = allowing(&lab, &[GOOD])?;
    assert_eq!(sandbox.https(&lab, GOOD, site.address())?, greeting(GOOD));
    let during = host_state(&lab)?;
    sandbox.finish()?;

    for state in [during, host_state(&lab)?] {
        assert_eq!(before.symmetric_difference(&state).collect::<Vec<_>>(), [""; 0]);
    }
    Ok(())
}

#[test]
fn a_daemon_adds_nothing_to_the_host_but_its_veth() -> Result<()> {
    let lab = lab()?;
    let site = lab.site(GOOD)?;
    // Its links would gain addresses and routes in the background.
    for links in ["all", "default"] {
        lab.host().sysctl(&format!("ipv6/conf/{links}/disable_ipv6"), "1")?;
    }
    let guest = lab.guest("veth0", 0)?;
    assert_eq!(guest.http(GOOD, site.address())?.status(), 200);
    let before = host_state(&lab)?;

    let _daemon = lab.daemon(&[])?;
    live::outgate(&lab, &["attach", "--name=a", "--interface=veth0", "--allow", GOOD])?;
    guest.assert_reaches(&lab, GOOD)?;

    let during = host_state(&lab)?;
    let changes = before.symmetric_difference(&during).filter(|line| !line.contains("outgate0"));
    assert_eq!(changes.collect::<Vec<_>>(), [""; 0]);
    Ok(())
}

/// The links, addresses, routes, firewall tables and sysctls of the host, a line each.
fn host_state(lab: &Lab) -> Result<BTreeSet<String>> {
    let state = lab.host().enter(|| {
        let mut state = BTreeSet::new();
        // Only so many columns: the rest are counters.
        for (table, columns) in [
            ("dev", 1),
            ("if_inet6", 3),
            ("route", 3),
            ("ipv6_route", 5),
            ("fib_trie", 3),
            ("ip_tables_names", 1),
        ] {
            let text =
                fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap_or_default();
            state.extend(text.lines().map(|line| {
                format!("{table}: {:?}", line.split_whitespace().take(columns).collect::<Vec<_>>())
            }));
        }
        state.insert(format!("routing rules: {:?}", dump_size(None, RTM_GETRULE, 12)));
        let tables = dump_size(Some(netlink::NETFILTER), NFT_MSG_GETTABLE, 4);
        state.insert(format!("nftables: {tables:?}"));
        let mut sysctls = tree(Path::new("/proc/sys/net"));
        // These are a counter, and keys that the kernel draws on first use.
        sysctls.retain(|file| {
            !["_count", "_key"].iter().any(|end| file.to_string_lossy().ends_with(end))
        });
        state.extend(
            sysctls.iter().map(|file| format!("{file:?}: {:?}", fs::read_to_string(file).ok())),
        );
        state
    })?;
    assert!(state.iter().any(|line| line.starts_with("dev") && line.contains(Lab::UPLINK)));
    Ok(state)
}

/// How long a netlink listing is. `header` is the size of its request, which is all zeros.
fn dump_size(family: Option<Protocol>, kind: u16, header: u8) -> rustix::io::Result<usize> {
    const DUMP_REQUEST: u16 = 0x301;
    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, family)?;
    let size = u32::from(16 + header).to_ne_bytes();
    let mut request = [&size[..], &kind.to_ne_bytes(), &DUMP_REQUEST.to_ne_bytes()].concat();
    request.resize((16 + header).into(), 0);
    rustix::io::write(&socket, &request)?;
    rustix::io::read(&socket, &mut [0; 8192])
}

const RTM_GETRULE: u16 = 34;
const NFT_MSG_GETTABLE: u16 = 0xa01;

/// The folders of the cgroups that a process is in and this test is not.
fn own_cgroups(process: Process) -> Result<Vec<PathBuf>> {
    let ours = fs::read_to_string("/proc/self/cgroup")?;
    let theirs = fs::read_to_string(format!("/proc/{}/cgroup", process.0))?;
    let folders = theirs.lines().filter(|line| !ours.lines().any(|our| our == *line));
    let folders = folders.filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let folders = folders.map(|(kind, path)| PathBuf::from(format!("/sys/fs/cgroup/{kind}{path}")));
    Ok(folders.filter(|folder| folder.exists()).collect())
}

/// Everything below a folder.
fn tree(folder: &Path) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| tree(&path).into_iter().chain([path])).collect()
}
