//! The internet's recursive resolver: programmable, and recording every query as it came.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};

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
}

#[derive(Default)]
struct State {
    zone: HashMap<String, Entry>,
    ttl: Option<u32>,
    queries: Vec<Query>,
}

enum Entry {
    Records(Vec<RData>),
    Rotation(VecDeque<RData>),
    Alias(String),
    Fault(Fault),
}

impl Resolver {
    /// Gives `name` these addresses, in place of whatever it had.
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

    /// Makes lookups of `name` fail.
    pub fn fail(&self, name: &str, fault: Fault) {
        self.insert(name, Entry::Fault(fault));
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

    pub(crate) fn serve(&self, namespace: &Namespace, address: SocketAddr) -> Result<[Server; 2]> {
        let (udp, tcp) = (self.clone(), self.clone());
        Ok([
            Server::udp(namespace, address, move |query| udp.answer(query, Message::max_payload))?,
            Server::tcp(namespace, address, move |stream| {
                let resolver = tcp.clone();
                move || resolver.converse(&stream)
            })?,
        ])
    }

    fn insert(&self, name: &str, entry: Entry) {
        self.0.lock().zone.insert(name.to_owned(), entry);
    }

    fn converse(&self, mut stream: &TcpStream) -> io::Result<()> {
        loop {
            let mut length = [0; 2];
            stream.read_exact(&mut length)?;
            let mut query = vec![0; u16::from_be_bytes(length).into()];
            stream.read_exact(&mut query)?;
            if let Some(reply) = self.answer(&query, |_| u16::MAX) {
                let length = u16::try_from(reply.len()).map_err(io::Error::other)?;
                stream.write_all(&[&length.to_be_bytes()[..], &reply].concat())?;
            }
        }
    }

    fn answer(&self, bytes: &[u8], size_limit: fn(&Message) -> u16) -> Option<Vec<u8>> {
        let query = Message::from_vec(bytes).ok();
        let question = query.as_ref().and_then(|query| query.queries.first().cloned());
        let name = question.as_ref().map(|question| key(&question.name)).unwrap_or_default();
        let mut state = self.0.lock();
        state.queries.push(Query { name, bytes: bytes.to_vec() });
        let (query, question) = (query?, question?);

        let mut reply = Message::response(query.metadata.id, OpCode::Query);
        reply.metadata.recursion_desired = query.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.edns = query.edns.as_ref().map(|_| Edns::new());
        reply.metadata.response_code =
            state.look_up(question.name.clone(), question.query_type, &mut reply.answers)?;
        reply.add_query(question);
        let whole = reply.to_vec().ok()?;
        if whole.len() <= size_limit(&query).into() {
            Some(whole)
        } else {
            reply.truncate().to_vec().ok()
        }
    }
}

impl State {
    /// Follows aliases from `name`, collecting the answers. `None` is silence.
    fn look_up(
        &mut self,
        mut name: Name,
        kind: RecordType,
        answers: &mut Vec<Record>,
    ) -> Option<ResponseCode> {
        let ttl = self.ttl.unwrap_or(DEFAULT_TTL);
        for _ in 0..LONGEST_CHAIN {
            let record = |data: &RData| Record::from_rdata(name.clone(), ttl, data.clone());
            let wanted = |data: &&RData| data.record_type() == kind;
            match self.zone.get_mut(&key(&name)) {
                None => return Some(ResponseCode::NXDomain),
                Some(Entry::Fault(Fault::ServFail)) => return Some(ResponseCode::ServFail),
                Some(Entry::Fault(Fault::Refused)) => return Some(ResponseCode::Refused),
                Some(Entry::Fault(Fault::Silence)) => return None,
                Some(Entry::Records(all)) => answers.extend(all.iter().filter(wanted).map(record)),
                Some(Entry::Rotation(all)) => {
                    if let Some(next) = all.front().filter(wanted) {
                        answers.push(record(next));
                        all.rotate_left(1);
                    }
                }
                Some(Entry::Alias(target)) => {
                    let target = Name::from_ascii(format!("{target}.")).ok()?;
                    answers.push(record(&RData::CNAME(CNAME(target.clone()))));
                    name = target;
                    continue;
                }
            }
            return Some(ResponseCode::NoError);
        }
        Some(ResponseCode::ServFail)
    }
}

fn key(name: &Name) -> String {
    name.to_lowercase().to_ascii().trim_end_matches('.').to_owned()
}

const DEFAULT_TTL: u32 = 300;
const LONGEST_CHAIN: usize = 16;
