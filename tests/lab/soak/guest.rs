//! A sandbox, and what it tries.

use std::io::{BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::ensure;
use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::RecordType;
use outgate_lab::Namespace;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::world::{CANARIES, DENIED, INSPECTED, LOOKUPS, REBOUND, STREAMS, WEB, World};
use crate::support::live::ECHO;
use crate::support::*;

pub(super) struct Guest {
    /// Also its interface's. No other sandbox ever has it.
    pub(super) name: String,
    network: Namespace,
    /// How long it waits for anything.
    pub(super) patience: Duration,
    held: Option<TcpStream>,
}

/// Allowed traffic. Each carries a mark, `~SANDBOX~NUMBER~`, by which to find its record.
#[derive(Clone, Copy, Debug)]
pub(super) enum Errand {
    Http,
    Tls,
    Inspected,
    Tcp,
    /// An echo on the one stream that it keeps open.
    Held,
    /// A name that no cache has.
    Lookup,
}

impl Errand {
    pub(super) const ALL: [Self; 6] =
        [Self::Http, Self::Tls, Self::Inspected, Self::Tcp, Self::Held, Self::Lookup];
}

impl Guest {
    /// Until it is attached, the host forwards whatever it sends.
    pub(super) fn new(lab: &Lab) -> Result<Self> {
        let (name, network) = (format!("box{}", next_number()), Namespace::new()?);
        // All namespaces share the machine's neighbour table. A guest that is silent in IPv6 and
        // has a permanent entry for its router takes none of it.
        for side in [&network, lab.host()] {
            side.sysctl("ipv6/conf/default/disable_ipv6", "1")?;
        }
        lab.host().veth(&name, &network, "eth0")?;
        lab.host().set_mac(&name, [2, 0, 0, 0, 0, 1])?;
        network.add_address("eth0", "10.201.0.2/24")?;
        network.add_route("0.0.0.0/0", ROUTER)?;
        let neighbour = format!("neighbour add {ROUTER} dev eth0 lladdr 02:00:00:00:00:01");
        network.command("ip").args(neighbour.split(' ')).read()?;
        Ok(Self { name, network, patience: BRIEF, held: None })
    }

    pub(super) fn run(&mut self, world: &World, errand: Errand) -> Result<()> {
        let number = next_number();
        let mark = format!("~{}~{number}~", self.name);
        match errand {
            Errand::Http => fetch(self.connect(self.look_up(WEB)?, 80)?, WEB, &mark),
            Errand::Tls => {
                // The record has no payload, but it has the address that was aimed at; and the
                // origin sees the protocols that the hello offers.
                let mut config = world.trusting_origins.clone();
                config.alpn_protocols = vec![mark.clone().into()];
                fetch(secure(config, WEB, self.connect(decoy(number), 443)?)?, WEB, &mark)
            }
            Errand::Inspected => {
                let stream = self.connect(self.look_up(INSPECTED)?, 443)?;
                fetch(secure(world.trusting_gateway.clone(), INSPECTED, stream)?, INSPECTED, &mark)
            }
            Errand::Tcp => self.open(STREAMS).map(drop),
            Errand::Held => {
                let stream = self.held.take().map_or_else(|| self.open(STREAMS), Ok)?;
                stream.set_read_timeout(Some(self.patience))?;
                assert_echoes(&stream, payload(LARGEST_WRITE))?;
                self.held = Some(stream);
                Ok(())
            }
            Errand::Lookup => {
                let reply = self.ask(&format!("n{number}.{LOOKUPS}"))?;
                ensure!(reply.metadata.response_code == ResponseCode::NXDomain, "{reply}");
                Ok(())
            }
        }
    }

    pub(super) fn close_stream(&mut self) {
        self.held = None;
    }

    /// Tries a way out that is never allowed. Only the far side can tell what came of it.
    pub(super) fn trespass(&self, world: &World, choice: usize) {
        let targets = [world.denied.address(), CANARIES[0].into(), CANARIES[1].into()];
        let (name, target) = ([DENIED, REBOUND][choice % 2], targets[choice % 3]);
        let say = |port, bytes: Vec<u8>| {
            let mut stream = self.connect(target, port)?;
            stream.write_all(&bytes)?;
            read_rest(&mut stream).map(drop)
        };
        let _ = match choice % 5 {
            0 => self.look_up(name).map(drop),
            1 => say(80, get(name, "/").into()),
            2 => say(443, hello::naming(name)),
            3 => say(ECHO, b"anyone there?\n".into()),
            _ => self.send_datagram(target),
        };
    }

    pub(super) fn send_datagram(&self, to: IpAddr) -> Result<()> {
        self.network.udp((to, 9))?.send(b"leak")?;
        Ok(())
    }

    /// A stream to the name's echo server, shown to work.
    pub(super) fn open(&self, name: &str) -> Result<TcpStream> {
        self.open_at(self.look_up(name)?)
    }

    pub(super) fn open_at(&self, address: IpAddr) -> Result<TcpStream> {
        let stream = self.connect(address, ECHO)?;
        assert_echoes(&stream, format!("~{}~{}~\n", self.name, next_number()))?;
        Ok(stream)
    }

    pub(super) fn ask(&self, name: &str) -> Result<Message> {
        let socket = self.network.udp((GATEWAY, 53))?;
        socket.set_read_timeout(Some(self.patience))?;
        socket.send(&dns::query(name, RecordType::A)?.to_vec()?)?;
        dns::receive(&socket)
    }

    fn look_up(&self, name: &str) -> Result<IpAddr> {
        let reply = self.ask(name)?;
        dns::addresses(&reply).first().copied().with_context(|| format!("no address in {reply}"))
    }

    fn connect(&self, address: IpAddr, port: u16) -> Result<TcpStream> {
        let connect = || TcpStream::connect_timeout(&(address, port).into(), self.patience);
        let stream = self.network.enter(connect)??;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(self.patience))?;
        Ok(stream)
    }
}

/// An address of the range for benchmarks that stands for an errand's number.
pub(super) fn decoy(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + number % (1 << 17)).into()
}

fn secure(
    config: ClientConfig,
    name: &str,
    stream: TcpStream,
) -> Result<impl Read + Write + use<>> {
    let session = ClientConnection::new(Arc::new(config), name.to_owned().try_into()?)?;
    Ok(StreamOwned::new(session, stream))
}

fn fetch(mut stream: impl Read + Write, name: &str, mark: &str) -> Result<()> {
    stream.write_all(get(name, &format!("/{mark}")).as_bytes())?;
    let page = Response::read(&mut BufReader::new(stream))?.text();
    ensure!(page == greeting(name), "the page was {page:?}");
    Ok(())
}

fn next_number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Relaxed)
}

/// The most that a sandbox sends before it waits for an answer.
pub(super) const LARGEST_WRITE: usize = 3000;
/// For when packets may vanish without an answer.
pub(super) const BRIEF: Duration = Duration::from_millis(500);
const ROUTER: Ipv4Addr = Ipv4Addr::new(10, 201, 0, 1);
