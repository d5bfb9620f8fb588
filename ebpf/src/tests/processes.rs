//! The process behind a packet, with real sockets in a sandbox's namespace.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};

use socket2::SockRef;

use super::entry::{PATIENCE, guard};
use super::frames::{FAMILIES, V4};
use super::rig::usual;
use super::stacks::{connect, inside, try_quic};
use crate::layout::PROCESSES_EACH;
use crate::{
    Attribution, Event, Gateway, Interface, Process, ProcessTable, SandboxId, SandboxNetwork,
    Settings,
};

fn this_process() -> Process {
    let exe = std::env::current_exe().unwrap().into_os_string().into_vec();
    Process { pid: std::process::id(), exe, step: None }
}

/// The senders of the packets that have been refused since the last call.
fn senders(gateway: &mut Gateway) -> Vec<(SandboxId, Option<Process>)> {
    let mut senders = Vec::new();
    gateway.events(&mut |id, event| match event {
        Event::Refused(refused) => senders.push((id, refused.process)),
        other => panic!("{other:?}"),
    });
    senders
}

fn entries(gateway: &Gateway) -> usize {
    gateway.datapath.processes.entries.keys().count()
}

#[test]
fn an_accepted_socket_has_a_mark_that_names_its_client_to_that_sandbox_alone() {
    let network = SandboxNetwork::new().unwrap();
    let (mut gateway, id) = guard(&network);
    assert!(gateway.attribution_error().is_none(), "{:?}", gateway.attribution_error());
    let table = ProcessTable::from(gateway.process_table().unwrap());
    for (family, listeners) in FAMILIES.into_iter().zip(gateway.listen(1).unwrap().remove(0)) {
        let listener = TcpListener::from(listeners.tcp);
        listener.set_nonblocking(false).unwrap();
        let _client = connect(&network, SocketAddr::new(family.remote, 8443)).unwrap();
        let mark = SockRef::from(&listener.accept().unwrap().0).mark().unwrap();
        assert_eq!(table.marked(id.alias(), mark), Some(this_process()));
        assert_eq!(table.marked(id.next().alias(), mark), None);
        assert_eq!(table.marked(id.alias(), mark + PROCESSES_EACH), None);
    }
}

#[test]
fn a_refused_packet_names_its_sender_unless_the_sockets_are_the_runtimes() {
    let network = SandboxNetwork::new().unwrap();
    let (mut gateway, id) = guard(&network);
    try_quic(&network, V4);
    assert_eq!(senders(&mut gateway), [(id, Some(this_process()))]);
    gateway.configure(id, Settings { attribution: Attribution::Nothing, ..usual() }).unwrap();
    try_quic(&network, V4);
    assert_eq!(senders(&mut gateway), [(id, None)]);
}

#[test]
fn a_socket_names_its_process_only_in_the_sandbox_that_it_first_sent_from() {
    let network = SandboxNetwork::new().unwrap();
    let (mut gateway, first) = guard(&network);
    let socket = inside(&network, || UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.connect((V4.remote, 443)).unwrap();
    let try_socket = || socket.send(&[7]).and_then(|_| socket.recv(&mut [0])).unwrap_err();
    try_socket();
    assert_eq!(senders(&mut gateway), [(first, Some(this_process()))]);

    let interface = Interface::find(Some(&network.outside()), SandboxNetwork::INTERFACE).unwrap();
    let second = gateway.attach(interface).unwrap();
    gateway.configure(second, usual()).unwrap();
    try_socket();
    try_quic(&network, V4);
    assert_eq!(senders(&mut gateway), [(second, None), (second, Some(this_process()))]);
}

#[test]
fn a_sandbox_has_a_bounded_part_of_the_table_which_goes_with_it() {
    let network = SandboxNetwork::new().unwrap();
    let (mut gateway, id) = guard(&network);
    (0..10).for_each(|_| _ = try_quic(&network, V4));
    assert_eq!(entries(&gateway), 1, "one process needs one entry");

    // The datapath refuses this address at once.
    let count = PROCESSES_EACH + 20;
    let script =
        format!("i=0; while [ $i -lt {count} ]; do i=$((i + 1)); busybox nc 240.0.0.9 1; done");
    let mut shell = std::process::Command::new("sh");
    inside(&network, || shell.args(["-c", &script]).output()).unwrap();
    assert_eq!(entries(&gateway), PROCESSES_EACH as usize);

    gateway.remove(id, &mut |_, _| ());
    assert_eq!(entries(&gateway), 0);
}

#[test]
fn the_socket_hook_goes_with_its_gateway() {
    let gateway = Gateway::new(1).unwrap();
    let programs = &gateway.datapath.socket_hook.as_ref().unwrap()._programs;
    let id = programs.program("note_socket_owner").unwrap().info().unwrap().id();
    crate::sys::open_program(id).unwrap();

    drop(gateway);
    // A child that another test is starting holds our descriptors for a moment.
    let deadline = Instant::now() + PATIENCE;
    while crate::sys::open_program(id).is_ok() {
        assert!(Instant::now() < deadline, "the program is still loaded");
        std::thread::sleep(Duration::from_millis(5));
    }
}
