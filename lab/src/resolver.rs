//! The internet's recursive resolver: programmable, and recording every query as it came.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use hickory_proto::op::{Edns, Message, OpCode, ResponseCode};
use hickory_proto::rr::rdata::CNAME;
use hickory_proto::rr::{Name, RData, Record, RecordType};

use crate::error::Result;
use crate::namespace::Namespace;
use crate::server::Server;
use crate::wait::Shared;

/// The zone and the query log. Names are lowercase, without a final dot; unknown ones are NXDOMAIN.
#[derive(Clone, Default)]
pub struct Resolver(Shared<State>);

/// A query as the resolver received it.
#[derive(Clone, Debug)]
pub struct Query {
    /// The first question's name, lowercase and without a final dot; empty if unreadable.
    pub name: String,
    /// The whole message.
    pub bytes: Vec<u8>,
}

/// A way for a lookup to go wrong.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Answer SERVFAIL.
    ServFail,
    /// Answer REFUSED.
    Refused,
    /// Do not answer.
    Silence,
    /// Answer NOTIMP.
    NotImp,
    /// Answer FORMERR.
    FormErr,
    /// Answer with a header and then bytes that are no records.
    Garbage,
    /// Lose this many queries, and then answer.
    Lose(u32),
    /// Answer FORMERR to a query with EDNS.
    NoEdns,
    /// Do not answer over TCP.
    NoTcp,
    /// Answer after this long. Other queries wait their turn.
    Delay(Duration),
}

#[derive(Default)]
struct State {
    zone: HashMap<String, Entry>,
    faults: HashMap<String, Fault>,
    ttl: Option<u32>,
    queries: Vec<Query>,
}

enum Entry {
    Records(Vec<RData>),
    Rotation(VecDeque<RData>),
    Alias(String),
}

impl Resolver {
    /// Gives `name`, which may start with `*.`, these addresses, in place of whatever it had.
    pub fn set(&self, name: &str, addresses: impl IntoIterator<Item = IpAddr>) {
        self.set_records(name, addresses.into_iter().map(RData::from));
    }

    /// Gives `name` records of any type.
    pub fn set_records(&self, name: &str, records: impl IntoIterator<Item = RData>) {
        self.insert(name, Entry::Records(records.into_iter().collect()));
    }

    /// Answers each query for `name` with the next of these addresses.
    pub fn rotate(&self, name: &str, addresses: impl IntoIterator<Item = IpAddr>) {
        self.insert(name, Entry::Rotation(addresses.into_iter().map(RData::from).collect()));
    }

    /// Makes `name` a CNAME of `target`. Answers hold the whole chain.
    pub fn alias(&self, name: &str, target: &str) {
        self.insert(name, Entry::Alias(target.to_owned()));
    }

    /// Makes lookups of `name` go wrong, until it is given records again.
    pub fn fail(&self, name: &str, fault: Fault) {
        self.0.lock().faults.insert(name.to_owned(), fault);
    }

    /// Sets the TTL of all later answers, which is otherwise five minutes.
    pub fn set_ttl(&self, seconds: u32) {
        self.0.lock().ttl = Some(seconds);
    }

    /// Every query so far.
    pub fn queries(&self) -> Vec<Query> {
        self.0.lock().queries.clone()
    }

    /// The distinct names asked for so far, sorted.
    pub fn names_asked(&self) -> Vec<String> {
        let mut names: Vec<_> = self.queries().into_iter().map(|query| query.name).collect();
        names.sort();
        names.dedup();
        names
    }

    /// Serves this zone at another address, until the result is dropped.
    pub fn listen(
        &self,
        namespace: &Namespace,
        address: impl Into<SocketAddr>,
    ) -> Result<Box<dyn Send>> {
        Ok(Box::new(self.serve(namespace, address.into())?))
    }

    pub(crate) fn serve(&self, namespace: &Namespace, address: SocketAddr) -> Result<[Server; 2]> {
        let (udp, tcp) = (self.clone(), self.clone());
        Ok([
            Server::udp(namespace, address, move |query| udp.answer(query, false))?,
            Server::tcp(namespace, address, move |stream| {
                let resolver = tcp.clone();
                move || resolver.converse(&stream)
            })?,
        ])
    }

    fn insert(&self, name: &str, entry: Entry) {
        let mut state = self.0.lock();
        state.faults.remove(name);
        state.zone.insert(name.to_owned(), entry);
    }

    fn converse(&self, mut stream: &TcpStream) -> io::Result<()> {
        loop {
            let mut length = [0; 2];
            stream.read_exact(&mut length)?;
            let mut query = vec![0; u16::from_be_bytes(length).into()];
            stream.read_exact(&mut query)?;
            if let Some(reply) = self.answer(&query, true) {
                let length = u16::try_from(reply.len()).map_err(io::Error::other)?;
                stream.write_all(&[&length.to_be_bytes()[..], &reply].concat())?;
            }
        }
    }

    fn answer(&self, bytes: &[u8], is_tcp: bool) -> Option<Vec<u8>> {
        let query = Message::from_vec(bytes).ok();
        let question = query.as_ref().and_then(|query| query.queries.first().cloned());
        let name = question.as_ref().map(|question| key(&question.name)).unwrap_or_default();
        let fault = self.0.lock().receive(Query { name, bytes: bytes.to_vec() });
        let (query, question) = (query?, question?);

        let mut reply = Message::response(query.metadata.id, OpCode::Query);
        reply.metadata.recursion_desired = query.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.edns = query.edns.as_ref().map(|_| Edns::new());
        if let Some(Fault::Delay(delay)) = fault {
            thread::sleep(delay);
        }
        reply.metadata.response_code = match fault {
            Some(Fault::Silence | Fault::Lose(_)) => return None,
            Some(Fault::NoTcp) if is_tcp => return None,
            Some(Fault::Garbage) => {
                return Some([&bytes[..2], &[0x81, 0x80], &[0xff; 20][..]].concat());
            }
            Some(Fault::ServFail) => ResponseCode::ServFail,
            Some(Fault::Refused) => ResponseCode::Refused,
            Some(Fault::NotImp) => ResponseCode::NotImp,
            Some(Fault::FormErr) => ResponseCode::FormErr,
            Some(Fault::NoEdns) if query.edns.is_some() => ResponseCode::FormErr,
            Some(Fault::NoEdns | Fault::NoTcp | Fault::Delay(_)) | None => self.0.lock().look_up(
                question.name.clone(),
                question.query_type,
                &mut reply.answers,
            ),
        };
        reply.add_query(question);
        let whole = reply.to_vec().ok()?;
        if is_tcp || whole.len() <= query.max_payload().into() {
            Some(whole)
        } else {
            reply.truncate().to_vec().ok()
        }
    }
}

impl State {
    /// Logs a query, and says what goes wrong with it.
    fn receive(&mut self, query: Query) -> Option<Fault> {
        let fault = match self.faults.get_mut(&query.name) {
            Some(Fault::Lose(0)) | None => None,
            Some(Fault::Lose(left)) => {
                *left -= 1;
                Some(Fault::Silence)
            }
            Some(fault) => Some(*fault),
        };
        self.queries.push(query);
        fault
    }

    /// Follows aliases from `name`, collecting the answers.
    fn look_up(
        &mut self,
        mut name: Name,
        kind: RecordType,
        answers: &mut Vec<Record>,
    ) -> ResponseCode {
        let ttl = self.ttl.unwrap_or(DEFAULT_TTL);
        for _ in 0..LONGEST_CHAIN {
            let record = |data: &RData| Record::from_rdata(name.clone(), ttl, data.clone());
            let wanted = |data: &&RData| data.record_type() == kind;
            let own = Some(key(&name)).filter(|own| self.zone.contains_key(own));
            match self.zone.get_mut(&own.unwrap_or_else(|| format!("*.{}", key(&name.base_name()))))
            {
                None => return ResponseCode::NXDomain,
                Some(Entry::Records(all)) => answers.extend(all.iter().filter(wanted).map(record)),
                Some(Entry::Rotation(all)) => {
                    if let Some(next) = all.front().filter(wanted) {
                        answers.push(record(next));
                        all.rotate_left(1);
                    }
                }
                Some(Entry::Alias(target)) => {
                    let Ok(target) = Name::from_ascii(format!("{target}.")) else { break };
                    answers.push(record(&RData::CNAME(CNAME(target.clone()))));
                    name = target;
                    continue;
                }
            }
            return ResponseCode::NoError;
        }
        ResponseCode::ServFail
    }
}

fn key(name: &Name) -> String {
    name.to_lowercase().to_ascii().trim_end_matches('.').to_owned()
}

const DEFAULT_TTL: u32 = 300;
const LONGEST_CHAIN: usize = 16;
