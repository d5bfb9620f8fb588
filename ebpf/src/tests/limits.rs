//! Floods. No test races the clock: a bound allows for the time that passed, or the bucket is
//! emptied beforehand.

use std::time::Instant;

use super::frames::*;
use super::rig::*;
use crate::{Refusal, Settings};

/// The most that a bucket can have let through by now.
fn allowance(burst: u64, per_second: u64, since: Instant) -> u64 {
    burst + 1 + per_second * u64::try_from(since.elapsed().as_micros()).unwrap() / 1_000_000
}

#[test]
fn every_refusal_is_an_event_or_a_count() {
    let mut rig = Rig::new(&usual());
    let start = Instant::now();
    for _ in 0..500 {
        rig.send(&V4.udp(443).frame());
        rig.send(&V6.icmp(V6.echo).frame());
        rig.receive(NEIGHBOUR, &V4.udp(443).reversed().frame());
    }
    let events = rig.refusals();
    assert!((32..=allowance(32, 8, start)).contains(&(events.len() as u64)), "{}", events.len());
    for &refusal in Refusal::ALL {
        let sent = [Refusal::Udp, Refusal::Icmp, Refusal::Inbound].contains(&refusal);
        let reported = events.iter().filter(|&&event| event == refusal).count() as u64;
        assert_eq!(reported + rig.unreported(refusal), if sent { 500 } else { 0 }, "{refusal:?}");
    }
}

#[test]
fn refusals_that_find_the_ring_full_are_counted() {
    let mut rig = Rig::new(&usual());
    for _ in 0..1000 {
        rig.set_due(Bucket::Events, 0);
        rig.send(&V4.udp(443).frame());
    }
    assert_ne!(rig.unreported(Refusal::Udp), 0);
    assert_eq!(rig.events().len() as u64 + rig.unreported(Refusal::Udp), 1000);
}

#[test]
fn a_whole_burst_passes_and_then_no_more_than_the_rate() {
    let settings =
        Settings { connections_per_second: Some(50), udp_ports: vec![123..=123], ..usual() };
    let mut rig = Rig::new(&settings);
    for (packet, burst, rate) in
        [(V4.tcp(443, SYN), 50, 50), (V4.udp(53), 2000, 2000), (V4.udp(123), 2000, 20_000)]
    {
        let (frame, passed) = (packet.frame(), packet.source(alias(SANDBOX, V4, 0)).redirected());
        let start = Instant::now();
        assert!((0..burst).all(|_| rig.send(&frame) == passed), "{packet:?}");
        let more = (0..3 * burst).filter(|_| rig.send(&frame) == passed).count() as u64;
        assert!(burst + more <= allowance(burst, rate, start), "{packet:?}: {more} more");
    }
}

#[test]
fn an_empty_bucket_sheds_only_its_own_kind_of_its_own_sandbox() {
    let settings = Settings { udp_ports: vec![123..=123], ..usual() };
    let mut rig = Rig::new(&settings);
    for family in FAMILIES {
        let (syn, query, datagram) = (family.tcp(443, SYN), family.udp(53), family.udp(123));
        let packets = [&syn, &query, &datagram, &family.tcp(443, ACK)];
        for (index, bucket, refusal, fate) in [
            (0, Bucket::Connections, Refusal::ConnectionRate, syn.reset().redirected()),
            (1, Bucket::Queries, Refusal::QueryRate, Fate::Dropped),
            (2, Bucket::Datagrams, Refusal::DatagramRate, Fate::Dropped),
        ] {
            let passed = |id| packets.map(|p| p.source(alias(id, family, 0)).redirected());
            rig.attach(SANDBOX, &settings);
            rig.exhaust(bucket);
            let mut expected = passed(SANDBOX);
            expected[index] = fate;
            assert_eq!(packets.map(|packet| rig.send(&packet.frame())), expected, "{refusal:?}");
            assert_eq!(rig.refusals(), [refusal]);

            rig.attach(SECOND_SANDBOX, &settings);
            assert_eq!(packets.map(|packet| rig.send(&packet.frame())), passed(SECOND_SANDBOX));
        }
    }
}
