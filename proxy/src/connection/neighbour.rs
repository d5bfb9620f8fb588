//! A connection from a sandbox to another on its network. Its bytes are relayed unread.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use outgate_api::record::{Ending, Entry, Event, Remedy};
use outgate_policy::{Decision, Hostname, Judge, Reason};
use tokio::net::TcpStream;

use crate::flow::Flow;
use crate::flow::sockets::UpstreamSocket;
use crate::hold::Hold;
use crate::host::Member;
use crate::relay::relay_opaque;
use crate::sandbox::InwardRoute;
use crate::upstream::inward::{self, GATEWAY_SOURCE};
use crate::{dns, socket};

/// The name that a connection is judged by, and the neighbour that has it now, if any does.
pub(super) struct Neighbour(Hostname, Option<Arc<Member>>);

/// Returns `None` unless the flow's destination stands for a neighbour's name, or is its address.
pub(super) fn find(flow: &Flow) -> Option<Neighbour> {
    let (address, port) = (flow.destination.ip(), flow.destination.port());
    if port == dns::PORT {
        return None;
    }
    if let Some(name) = flow.sandbox.neighbour_behind(flow.shared(), address) {
        let member = flow.sandbox.neighbours(flow.shared()).named(&name);
        return Some(Neighbour(name, member));
    }
    flow.sandbox.config.load().member.as_ref()?;
    let member = flow.sandbox.neighbours(flow.shared()).at(address)?;
    // An address names nothing, so a rule that denies any of the names beats one that allows another.
    let rank = |name: &&Hostname| match flow.judge(|judge| judge.peer_decision(name, port)) {
        Err(denial) if denial.rule.is_some() => 0,
        Ok(_) => 1,
        Err(denial) if denial.reason != Reason::NoRule => 2,
        Err(_) => 3,
    };
    let name = member.membership.names.iter().min_by_key(rank)?.clone();
    Some(Neighbour(name, Some(member)))
}

pub(super) async fn serve(flow: &Flow, client: &TcpStream, Neighbour(name, member): Neighbour) {
    let port = flow.destination.port();
    flow.set_host(Some(name.as_str()));
    let Some(member) = member else {
        let decision = flow.judge(|judge| judge.peer_decision(&name, port));
        let decision = decision.err().unwrap_or(Reason::NoPeer.into());
        // No rule would help while the neighbour is missing.
        let remedy = (decision.reason == Reason::NoRule).then_some(Remedy::None);
        return flow.record_denial(Entry { remedy, ..flow.entry(Event::Connect, &decision) });
    };
    flow.set_neighbour(&member.sandbox);
    if flow.sandbox.may_ask() {
        let describe = &|decision: &Decision| flow.entry(Event::Connect, decision);
        let others = member.membership.names.iter();
        let is_denied =
            |judge: &Judge| others.clone().any(|it| judge.check_peer_denies(it, port).is_err());
        let ask = |judge: &Judge| judge.ask_peer(&name, Some(port)).filter(|_| !is_denied(judge));
        let hold = Hold { flow, client: Some(client), describe };
        if let Err(decision) = hold.wait(ask).await {
            return deny(flow, &decision, &member);
        }
    }
    let route = InwardRoute::Neighbour { name, port, target: member.alias };
    if let Err(decision) = flow.commit_inward(route).await {
        return deny(flow, &decision, &member);
    }
    socket::enable_quick_acks(client);
    let buffers = flow.sockets.client.for_upstream();
    let dialled = inward::dial(flow, source(flow, &member), (member.alias, port), &buffers).await;
    let wrap = |stream| UpstreamSocket::new(stream, buffers, None).map_err(|it| it.to_string());
    match dialled.and_then(wrap) {
        Ok(server) => relay_opaque(flow, client, &flow.sockets.set_upstream(server)).await,
        Err(cause) => flow.finish(Ending::Unreachable, Some(cause)),
    }
}

fn deny(flow: &Flow, decision: &Decision, member: &Member) {
    let is_cause = decision.reason == Reason::Quarantine && member.is_quarantined;
    let detail = is_cause.then(|| format!("{} is in quarantine", member.sandbox));
    flow.record_denial(Entry { detail, ..flow.entry(Event::Connect, decision) });
}

/// The address that `target` sees the connection come from: the caller's own, if that tells it from
/// its neighbours. A container with several interfaces then answers through the right one.
fn source(flow: &Flow, target: &Member) -> Ipv4Addr {
    let (config, neighbours) = (flow.sandbox.config.load(), flow.sandbox.neighbours(flow.shared()));
    // A target whose address is not known may have the same one.
    let is_known = target.membership.addresses.iter().any(IpAddr::is_ipv4);
    let caller = config.member.iter().filter(|it| is_known && it.alias != target.alias);
    let usable = |address: &IpAddr| match *address {
        IpAddr::V4(v4) if !v4.is_loopback() && neighbours.at(*address).is_some() => Some(v4),
        IpAddr::V4(_) | IpAddr::V6(_) => None,
    };
    caller.flat_map(|it| &it.membership.addresses).find_map(usable).unwrap_or(GATEWAY_SOURCE)
}
